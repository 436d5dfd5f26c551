"""A seeded fault in the artifact of any task, on any target, fails the gate."""

import os
import random
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import every_task
import numpy as np
import onnx
import pytest
import scenes
import yaml
from onnx import numpy_helper
from projects import APP
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from edgekiln.errors import KilnError
from edgekiln.graphs.graph import Graph, Node, Ref
from edgekiln.store.job import Job

RULES = {"coreml": "coreml_link", "onnx": "onnx_link", "executorch": "executorch_lower"}
FAULTS = ["changed weight", "swapped input", "dropped op", "wrong function", "wrong output"]
NONLINEAR = {"gelu", "silu", "tanh", "relu", "erf", "sigmoid", "layer_norm", "rms_norm", "layernormalization"}
# Some of a seeded DETR's attention has no effect on its outputs, so a fault there would be none.
PROJECTS = every_task.PROJECTS | {"object-detection": lambda folder: scenes.project(folder, "yolos")}


def noisy(array, draw):
    return array + np.random.default_rng(draw.randrange(99)).normal(0, 0.2 * array.std(), array.shape).astype("f")


def twins(kinds, draw):
    """Two names with the same type, as a swap."""
    pairs = [(a, b) for a, b in combinations(kinds, 2) if kinds[a] == kinds[b]]
    return dict([pair := draw.choice(pairs), pair[::-1]]) if pairs else {}


def damage_graph(graph, fault, draw):
    if fault == "swapped input":
        read = [name for name in graph.weights if graph.types[name].is_float and len(graph.types[name].shape) > 1]
        swap = twins({n: graph.types[n] for n in graph.inputs}, draw) or twins({n: graph.types[n] for n in read}, draw)
        swapped = lambda leaf: Ref(swap.get(leaf.name, leaf.name)) if isinstance(leaf, Ref) else leaf  # noqa: E731
        graph.nodes = [node.with_arguments(swapped) for node in graph.nodes]
    elif fault == "dropped op":
        node = draw.choice([node for node in graph.body() if node.op.partition(".")[0] in NONLINEAR])
        graph.nodes[graph.nodes.index(node)] = replace(node, op="mul.Tensor", args=[node.args[0], 1.0], kwargs={})
    else:
        name = draw.choice(list(graph.outputs)) if fault == "wrong output" else next(iter(graph.outputs))
        graph.nodes.append(Node("mul.Tensor", [Ref(graph.outputs[name]), 1.1], {}, ["wrong"], ""))
        graph.types["wrong"], graph.outputs[name] = graph.types[graph.outputs[name]], "wrong"
    return graph.tidied()


def damaged_inputs(job, fault, seed):
    """Gives the artifact's job other graphs or weights than those that parity is told of."""
    inputs, folder = dict(job.inputs), job.output.parent.parent
    graphs = {role: Graph.load(path) for role, path in inputs.items() if role.startswith("traces/")}
    if fault == "changed weight":
        tensors, draw = load_file(inputs["weights"]), random.Random(seed)
        used = sorted(name for name in next(iter(graphs.values())).weights.values() if name in tensors)
        name = draw.choice([name for name in used if tensors[name].ndim > 1])
        with safe_open(inputs["weights"], "numpy") as file:
            save_file(tensors | {name: noisy(tensors[name], draw)}, folder / "weights", file.metadata())
        return inputs | {"weights": folder / "weights"}
    for role in [random.Random(seed).choice(list(graphs))] if fault == "wrong function" else graphs:
        inputs[role] = folder / Path(role).name
        damage_graph(graphs[role], fault, random.Random(seed)).save(inputs[role])
    return inputs


def damage_onnx(path, fault, draw):
    model = onnx.load(path)
    graph = model.graph
    matrices = [each for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT and len(each.dims) > 1]
    if fault == "changed weight":
        chosen = draw.choice([each for each in matrices if min(each.dims[:2]) > 1])
        chosen.CopyFrom(numpy_helper.from_array(noisy(numpy_helper.to_array(chosen), draw), chosen.name))
    elif fault == "swapped input":
        swap = twins({each.name: each.type for each in graph.input}, draw)
        swap = swap or twins({each.name: list(each.dims) for each in matrices}, draw)
        for node in graph.node:
            node.input[:] = [swap.get(name, name) for name in node.input]
    elif fault == "dropped op":
        node = draw.choice([node for node in graph.node if node.op_type.lower() in NONLINEAR])
        node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output[:1]))
    else:
        name = draw.choice([each.name for each in graph.output if each.type.tensor_type.elem_type == 1])
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = ["right" if each == name else each for each in names]
        graph.initializer.append(numpy_helper.from_array(np.float32(1.1), "factor"))
        graph.node.append(onnx.helper.make_node("Mul", ["right", "factor"], [name]))
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("task", "target"),
    [(task, target) for task in PROJECTS for target in (["onnx"] if task == "ctc" else RULES)],
)
def test_every_planted_fault_fails(tmp_path, monkeypatch, task, target):
    project, build = PROJECTS[task](tmp_path), Job.build
    graphs = list(yaml.safe_load((project / "config.yaml").read_text())["graphs"])
    for graph in graphs:
        for linked in ("coreml", "executorch"):  # Linking would notice a graph that differs, or not read it.
            project.set(f"graphs.{graph}.{linked}.route", "plain")
    project.set("releases", {"app": {"target": target, "graphs": dict.fromkeys(graphs, "fp32")}})
    project.set("releases.app.gates", project.gates if target == "onnx" else {})
    project.build(APP)
    for seed, fault in enumerate(FAULTS[: 4 if target == "onnx" else 5], int(os.getenv("FAULT_SEED", "0"))):
        if (task, fault) == ("ctc", "swapped input"):  # No two of that model's tensors have one shape.
            continue
        victim = random.Random(seed).choice(graphs)

        def faulty(job, seed=seed, fault=fault, victim=victim):
            is_hit = job.step == RULES[target] and job.output.name.startswith(f"{victim}_")
            if is_hit and target != "onnx":
                job = job.model_copy(update={"inputs": damaged_inputs(job, fault, seed)})
            opened = build(job)
            if is_hit and target == "onnx":
                damage_onnx(job.output, fault, random.Random(seed))
            return opened

        monkeypatch.setattr(Job, "build", faulty)
        with pytest.raises(KilnError, match="the gate failed"):
            project.build(APP, RULES[target])
            pytest.fail(f"a {fault} in {victim} passed, with seed {seed}")
        assert "could not" not in "".join(project.json("results/parity/app.json")["reasons"]), fault
