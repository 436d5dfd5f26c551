"""Reads every sample as the later jobs will, and refuses whatever else can be known to fail before they start."""

from edgekiln.parity.measuring.trials import check_gates, check_inputs, check_tokenizer
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.tasks.span import Span


def build(job: Job) -> None:
    if spans := [Span(**span) for span in job.params["spans"]]:
        task, samples = load_task(job.inputs["source"], **job.params["task"]), job.group("samples")
        files = samples["evaluation_samples"], samples["calibration_samples"]
        check_inputs(task, spans, *files, truncate=job.params["truncate"])
        check_gates(task, job.params["gates"], files[0])
        check_tokenizer(task, list(job.params["runtimes"].values()))
    job.outputs["checked"].write_bytes(b"")
