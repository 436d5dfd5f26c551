"""Reads a model's samples into the trials of parity, and checks them before anything is converted."""

import random
import tempfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import zip_longest
from pathlib import Path
from pkgutil import resolve_name

from edgekiln.config.gates import OF_EVERY_GRAPH
from edgekiln.errors import KilnError, some
from edgekiln.parity.measuring.repeatable import check_repeatable, with_seeded_weights
from edgekiln.tasks.samples import Sample, calibration_samples, check_disjoint
from edgekiln.tasks.span import Span
from edgekiln.tasks.task import Task, Trial


def read_trials(
    task: Task, span: Span, evaluation: Path, calibration: Path, *, truncate: bool
) -> tuple[list[Sample], list[Trial]]:
    samples = task.samples(evaluation)
    check_disjoint(samples, task.samples(calibration))
    return samples, span.trials(task, samples, truncate=truncate)


def bounded(trials: list[Trial], max_samples: int | None) -> list[Trial]:
    """All edge trials stay. The functions take turns at giving a sample, each from across the whole file."""
    by_function: dict[str, list[int]] = defaultdict(list)
    for index, trial in enumerate(trials):
        by_function[trial.function] += [] if trial.edge else [index]
    orders = (random.Random(0).sample(own, len(own)) for own in by_function.values())
    kept = {*[index for turn in zip_longest(*orders) for index in turn if index is not None][:max_samples]}
    return [trial for index, trial in enumerate(trials) if trial.edge or trial.golden or index in kept]


def check_inputs(task: Task, spans: list[Span], evaluation: Path, calibration: Path, *, truncate: bool) -> None:
    """Reads every sample as later jobs will, and tries a user's module, before any time goes into converting."""
    model = task.build()  # First, as a model that the task refuses is the true cause of much else.
    task.check_is_float(model)
    for _ in task.batches(calibration_samples(task.samples, calibration)):
        pass
    trials = [
        trial for span in spans for trial in read_trials(task, span, evaluation, calibration, truncate=truncate)[1]
    ]
    if trials and not task.is_built_in:
        check_repeatable(*with_seeded_weights(model, task.build()), trials[0].reference)


def check_gates(task: Task, gates: Collection[str], evaluation: Path) -> None:
    """Refuses a gate on a metric that the model will not have. With a user's own trials, only the verdict can."""
    is_known = all(getattr(type(task), name).__module__.startswith("edgekiln.") for name in ("trials", "text_metrics"))
    samples = task.samples(evaluation)
    metrics = task.metrics(samples) | OF_EVERY_GRAPH
    if task.scorer and any(sample.reference is not None for sample in samples):
        metrics |= {"score", "score_drop", *task.scorer.companions}
    if is_known and (idle := [name for name in gates if name not in metrics]):
        raise KilnError(
            f"config.yaml: gate {idle[0]} cannot be judged: with {evaluation}, the model has only "
            f"{some(sorted(metrics), 20)}. Remove the gate, or give the samples their `label` or `reference`."
        )


def check_tokenizer(task: Task, runtimes: Sequence[str]) -> None:
    """`runtimes` has the module:Class of each runtime's own tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            task.check_tokenizer(list(map(resolve_name, runtimes)), Path(folder))
        except KilnError as error:
            if str(error).startswith(("config.yaml", str(task.source))):
                raise
            raise KilnError(f"{task.source}: {error}. Save a tokenizer that its tokenizer.json describes.") from error
