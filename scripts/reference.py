"""Computes the model's own answers ahead of the jobs that measure its artifacts."""

from edgekiln.parity.measuring.answers import Answers, shared_store
from edgekiln.parity.measuring.reference import load_reference
from edgekiln.parity.measuring.trials import bounded, read_trials
from edgekiln.store.job import Job
from edgekiln.tasks.load import load_task
from edgekiln.tasks.span import Span


def build(job: Job) -> None:
    inputs, params = job.inputs, job.params
    task, files = load_task(inputs["source"], **params["task"]), (inputs["samples"], inputs["calibration_samples"])
    _, trials = read_trials(task, Span(**params["span"]), *files, truncate=params["truncate"])
    if any(trial.identity for trial in trials):
        model = load_reference(inputs, params["task"], params["adapter"], params["hub"]).model
        Answers(model, bounded(trials, params["max_samples"]), shared_store(job)).compute_ahead()
    job.outputs["answered"].write_bytes(b"")
