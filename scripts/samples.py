"""Lists every sample's texts, one JSON object a line."""

import json

from edgekiln.parity.measurement import Measurement
from edgekiln.store.job import Job


def build(job: Job) -> None:
    rows = [
        {"graph": graph, "sample": trial.name, "rel_l2": trial.rel_l2} | trial.texts.model_dump()
        for graph, path in job.group("measurements").items()
        for trial in Measurement.load(path).trials
        if trial.texts
    ]
    job.outputs["samples"].write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
