"""Binds each bucket's graph to the weights, and saves it as TorchScript."""

import torch

from edgekiln.graphs.binding import Constants
from edgekiln.graphs.graph import Graph
from edgekiln.graphs.replay import GraphModule, signature
from edgekiln.store.job import Job
from edgekiln.weights.tensor_file import Weights


def build(job: Job) -> None:
    job.output.mkdir()
    for name, path in job.group("traces").items():
        graph = Graph.load(path)
        module = GraphModule(graph, Constants(graph, Weights(job.inputs["weights"]), {}))
        types = [graph.types[value] for value in graph.inputs]
        examples = [torch.zeros(each.shape, dtype=getattr(torch, each.dtype)) for each in types]
        torch.jit.trace(module, examples).save(job.output / f"{name}.pt")
        (job.output / f"{name}.json").write_text(signature(graph).model_dump_json())
