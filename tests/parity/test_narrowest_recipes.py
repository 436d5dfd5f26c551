"""The default gates of each target's narrowest recipe are loose, and must still fail a fault in any task.

The faults are planted in the model, whose recorded answers then stand for an artifact's.
"""

import copy
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from every_task import PROJECTS
from torch.overrides import TorchFunctionMode

from edgekiln.config.gates import coarser, limits
from edgekiln.parity.judge import judge
from edgekiln.parity.measuring.instability import Probe
from edgekiln.parity.metrics.compare import Comparer
from edgekiln.parity.metrics.pooling import run_of
from edgekiln.registry import built_in_tasks, targets
from edgekiln.tasks.answers import Answer, values_of
from edgekiln.tasks.load import load_task
from edgekiln.tasks.span import Span
from edgekiln.weights.modules import fill
from edgekiln.weights.tensor_file import Weights


class WithoutNonlinearities(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_dropped = function.__name__ in ("gelu", "silu", "relu", "tanh", "layer_norm")
        return args[0] if is_dropped else function(*args, **kwargs or {})


def narrowest(task, target):
    parts = built_in_tasks()[task].parts.values() if task in built_in_tasks() else ()
    has_int4 = any(part.is_language_model for part in parts)
    first, *others = (recipe for recipe in targets()[target].recipes if has_int4 or recipe != "int4")
    for other in others:
        first = coarser(first, other)
    return first


def recorded(project):
    """Gives the last graph's task, the model and the trials, as the gate would have them."""
    graphs = dict.fromkeys(yaml.safe_load((project / "config.yaml").read_text())["graphs"], "fp32")
    project.set("releases", {"app": {"target": "onnx", "graphs": graphs}})
    last = next((name for name in ("decoder", "text") if name in graphs), next(iter(graphs)))
    job = project.job(f"results/measurements/onnx/{last}_fp32.json")
    project.build(job.inputs["weights"])
    task = load_task(job.inputs["source"], **job.params["task"])
    trials = Span(**job.params["span"]).trials(task, task.samples(job.inputs["samples"]), truncate=False)
    return task, fill(task.build(), Weights(job.inputs["weights"])), trials


def with_noise(model, size):
    noisy, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in (each for each in noisy.parameters() if each.ndim > 1):
        weight.data = weight.data + size * weight.data.std() * torch.randn(weight.shape, generator=generator)
    return noisy


def changed(answer, change):
    values = change(values_of(answer))
    return replace(answer, values=values) if isinstance(answer, Answer) else values


@pytest.mark.parametrize("name", PROJECTS)
def test_every_planted_fault_fails_on_every_target(tmp_path, name):
    task, model, trials = recorded(PROJECTS[name](tmp_path))

    def answers(module, mode=nullcontext):
        with torch.inference_mode(), mode():
            return [trial.reference(module) for trial in trials]

    right = answers(model)
    faults = {
        "ruined weights": answers(with_noise(model, 0.7)),
        "dropped ops": answers(model, WithoutNonlinearities),
        "a wrong scale": [changed(each, lambda x: 1.5 * x) for each in right],
        "one sample negated": [changed(right[0], np.negative), *right[1:]],
        "one NaN": [*right[:-1], changed(right[-1], lambda x: np.where(x == x.max(), np.nan, x))],
    }
    for recipe in {narrowest(name, target) for target in ("coreml", "onnx", "executorch")}:
        compare = Comparer.of(right.__getitem__, [trial.edge for trial in trials], task.gives_labels, recipe)
        probe, gates = Probe(model, trials, compare, right.__getitem__), limits(recipe, {})

        def breaches(found, compare=compare, probe=probe, gates=gates):
            scored = [(trial, compare(a, b, trial.truth)) for trial, a, b in zip(trials, found, right, strict=True)]
            run = run_of(scored, {trial.function for trial in trials}, task.text_metrics, task.pooled_metrics)
            return judge(run, gates, probe.instability(run, gates)).breaches

        assert breaches([changed(each, lambda x: 1.001 * x) for each in right]) == []
        assert [fault for fault, found in faults.items() if not breaches(found)] == [], recipe


def test_no_built_in_task_is_left_out():
    assert PROJECTS.keys() >= built_in_tasks().keys()
