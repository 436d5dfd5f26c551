"""Gives a module to each target's stock converter, at one fixed shape and in fp32, and runs the result."""

from pathlib import Path

import coremltools as ct
import numpy as np
import onnxruntime
import tiny
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn
from torch.utils import _pytree

from edgekiln.errors import KilnError, first_line
from edgekiln.targets.coreml.executor import Executor
from zoo.outcomes import Outcome


class Called(nn.Module):
    def __init__(self, call, model=None):
        super().__init__()
        self.call, self.model = call, model

    def forward(self, *inputs):
        return tuple(_pytree.tree_leaves(self.call(*inputs)))


def agree(actual, expected):
    """NaN and infinities too."""
    pairs = [
        (np.asarray(one, np.float64), np.asarray(other, np.float64))
        for one, other in zip(actual, expected, strict=True)
    ]
    return all(
        one.size == other.size and np.allclose(one.ravel(), other.ravel(), 1e-3, 1e-4 * _scale(other), equal_nan=True)
        for one, other in pairs
    )


def _scale(array):
    return max(np.abs(array[np.isfinite(array)]).max(initial=0), 1)


def convert(module, example, other, target):
    """Captured on `example`, and judged on `other`."""
    with torch.no_grad():
        expected = module.eval()(*(x.clone() for x in other))
        try:
            actual = _CONVERTERS[target](module, example, [x.contiguous().numpy() for x in other])
        except KilnError as error:
            return Outcome("refused" if "would refuse" in str(error) else "unjudged", str(error))
        except Exception as error:
            return Outcome("refused", first_line(error))
    return Outcome("right" if agree(actual, expected) else "wrong")


def whole_sequence(model):
    """A language model's plain forward pass, with no cache: less than edgekiln converts. And two inputs for it."""

    def call(ids):
        given = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        cache = {"use_cache": False} if model.can_generate() else {}
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), **given, **cache)[0]

    inputs = [(torch.tensor([tiny.tokenizer()(text)["input_ids"]]),) for text in tiny.texts(3, [11, 11])]
    return Called(call, model), *inputs


def _coreml(module, example, inputs):
    """By torch.jit.trace or, if that fails, by torch.export."""
    settings = {"compute_precision": ct.precision.FLOAT32, "minimum_deployment_target": ct.target.iOS18}
    kinds = [ct.TensorType(shape=x.shape, dtype=np.float32 if x.is_floating_point() else np.int32) for x in example]
    try:
        model = ct.convert(torch.jit.trace(module, example, check_trace=False), inputs=kinds, **settings)
    except Exception:
        model = ct.convert(torch.export.export(module, example).run_decompositions({}), **settings)
    model.save("stock.mlpackage")
    given = dict(zip(model.input_description, inputs, strict=True))
    return list(Executor(Path("stock.mlpackage")).run("main", given).values())


def _onnx(module, example, inputs):
    exported = torch.onnx.export(module, example, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    return session.run(None, {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)})


def _executorch(module, example, inputs):
    edge = to_edge_transform_and_lower(torch.export.export(module, example), partitioner=[XnnpackPartitioner()])
    program = Runtime.get().load_program(edge.to_executorch().buffer)
    return program.load_method("forward").execute([torch.from_numpy(x) for x in inputs])


_CONVERTERS = {"coreml": _coreml, "onnx": _onnx, "executorch": _executorch}
