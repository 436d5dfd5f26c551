"""Computes the model's answer to each trial once, for all the artifacts that are made of the same weights."""

import hashlib
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from edgekiln.machine import cpu
from edgekiln.parity.metrics.compare import Output
from edgekiln.progress import progress
from edgekiln.store.atomic import remove, replacing
from edgekiln.store.hashes import STATE, digest
from edgekiln.store.job import Job
from edgekiln.store.keys.code import closure
from edgekiln.store.keys.packages import installed_version
from edgekiln.tasks.answers import Answer, arrays_of
from edgekiln.tasks.task import Trial

_MEASURING = "edgekiln.parity.measuring.setup"  # With the task, it is all the code that an answer depends on.
_FOLDER = STATE / "references"
_MODEL_AND_SAMPLES = ("source", "files", "base", "adapter", "pretrained", "samples", "media")  # The rule's inputs.
_FIELDS = ("text", "score", "is_embedding", "query", "reading", "result")
_LARGEST_BYTES = 1e9  # Further answers are computed each time.


@dataclass(frozen=True)
class Store:
    folder: Path
    threads: int | None = None  # Every job computes with so many, as another count sums in another order.


def shared_store(job: Job) -> Store:
    """Names a folder after all that an answer depends on, and removes those of earlier weights and samples."""
    threads = min(job.unkeyed.get("reference_threads", sys.maxsize), torch.get_num_threads())
    inputs = {role: digest(path) for role, path in job.inputs.items() if role.partition("/")[0] in _MODEL_AND_SAMPLES}
    code = closure(None, [_MEASURING, job.params["task"]["reference"].rpartition(":")[0]])
    versions = {package: installed_version(package) for package in code.packages}
    of_model = _FOLDER / job.inputs["source"].name
    folder = of_model / _key(inputs, job.params["adapter"], job.params["hub"], code.files, versions)
    for other in set(of_model.glob("*")) - {folder}:
        with suppress(OSError):
            remove(other)
    return Store(folder / _key(job.params["task"], cpu(), threads), threads)


class Answers:
    """Keeps the model's answers.

    The answer to a trial with an `identity` goes into the store, and none is held in memory.
    """

    def __init__(self, model: nn.Module, trials: Sequence[Trial], store: Store | None) -> None:
        self._model, self._trials, self._store, self._written = model, trials, store, 0

    def compute_ahead(self) -> None:
        """Computes and stores the answers that can be kept, up to the store's size limit."""
        for index, trial in enumerate(progress(self._trials, "Running the model")):
            if trial.identity and self._written < _LARGEST_BYTES:
                self[index]

    def __getitem__(self, index: int) -> Output:
        trial, store, own_threads = self._trials[index], self._store, torch.get_num_threads()
        path = store.folder / f"{_key(trial.identity)}.npz" if store and trial.identity else None
        if store and path:
            with suppress(Exception):  # A missing or damaged file only costs the time to compute it.
                return _load(path)
            torch.set_num_threads(store.threads or own_threads)
        try:
            with torch.inference_mode():
                output = trial.reference(self._model)
        finally:
            torch.set_num_threads(own_threads)
        if path and self._written < _LARGEST_BYTES and type(output) in (np.ndarray, Answer):
            self._written += sum(array.nbytes for array in arrays_of(output))
            with suppress(OSError):
                _save(output, path)
        return output


def _save(output: Output, path: Path) -> None:
    extras: dict = {}
    if isinstance(output, Answer):
        extras = {"fields": json.dumps({name: getattr(output, name) for name in _FIELDS})}
        extras |= {} if output.probabilities is None else {"probabilities": output.probabilities}
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, *arrays_of(output), **extras)


def _load(path: Path) -> Output:
    with np.load(path) as stored:
        values, *others = (stored[name] for name in stored.files if name.startswith("arr_"))
        if "fields" not in stored:
            return values
        fields = json.loads(stored["fields"].item())
        return Answer(values, probabilities=stored.get("probabilities"), others=tuple(others), **fields)


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
