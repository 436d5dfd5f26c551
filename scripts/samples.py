"""List every sample's texts, one JSON object a line."""

from edgekiln.pipeline.execute import main
from edgekiln.pipeline.job import Job


def build(job: Job) -> None:
    import json

    from edgekiln.parity.report import Measurement

    rows = [
        {"graph": role.partition("/")[0], "sample": trial.name, "rel_l2": trial.rel_l2} | trial.texts.model_dump()
        for role, path in job.inputs.items()
        for trial in Measurement.load(path).trials
        if trial.texts
    ]
    job.outputs["samples"].write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")


if __name__ == "__main__":
    main(build)
