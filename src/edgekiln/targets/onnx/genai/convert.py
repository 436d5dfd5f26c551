"""Converts the fused graph to ONNX, with the inputs that genai gives and with onnxruntime's fused kernels."""

from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter.ort_fusions.rms_normalization import fuse_rms_normalization
from onnxscript.rewriter.ort_fusions.skip_normalization import fuse_skip_rms_normalization

from edgekiln.graphs.cached_attention import OPERATOR
from edgekiln.targets.onnx.build.convert import converted
from edgekiln.targets.onnx.build.opsets import EXPORTED
from edgekiln.targets.onnx.build.writer import CONTRIB, Writer, replace

_STAND_IN = "edgekiln"  # The domain of the operator, until it has its cache.
_FLOAT, _INT32 = ir.TensorType(ir.DataType.FLOAT), ir.DataType.INT32


def convert(graph: Path, output: Path) -> None:
    pasts: list[tuple[ir.Value, ir.Value, list[Any]]] = []
    model = converted(graph, EXPORTED, {OPERATOR: _stand_in}, partial(_fuse, pasts))
    ids, start = model.graph.inputs[:2]
    model.graph.inputs.remove(start)
    ids.shape = ir.Shape(["batch_size", "sequence_length"])
    for past, present, shape in pasts:
        past.type, past.shape = _FLOAT, ir.Shape(["batch_size", shape[0], "past_sequence_length", shape[1]])
        present.type, present.shape = _FLOAT, ir.Shape(["batch_size", shape[0], "total_sequence_length", shape[1]])
        model.graph.outputs.append(present)
    del model.opset_imports[_STAND_IN]
    output.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))


def _stand_in(*given: Any) -> Any:
    query, key, value, _, cos, sin, *settings = given
    names = ("layer", "head_size", "scale", "window", "softcap")
    tensors = [each for each in (query, key, value, cos, sin) if each is not None]
    return torch.onnx.ops.symbolic(
        f"{_STAND_IN}::CachedAttention",
        tensors,
        dict(zip(names, settings, strict=True)),
        dtype=query.dtype,
        shape=query.shape,
        version=1,
    )


def _fuse(pasts: list[tuple[ir.Value, ir.Value, list[Any]]], model: ir.Model) -> None:
    graph = model.graph
    model.opset_imports.update({CONTRIB: 1, _STAND_IN: 1})
    _drop_idle_reshapes(graph)
    fuse_rms_normalization(model)
    fuse_skip_rms_normalization(model)
    ids, start = graph.inputs[:2]
    mask = ir.val("attention_mask", ir.DataType.INT64, ["batch_size", "total_sequence_length"])
    graph.inputs.append(mask)
    # The mask is as long as the cache where genai shares one buffer, so its sum is what says how much is filled.
    new = Writer(graph[0])
    filled = new.op("ReduceSum", mask, new.ints(1), keepdims=0)
    start.replace_all_uses_with(new.op("Sub", filled, new.op("Shape", ids, start=1)))
    last = new.op("Cast", new.op("Sub", filled, new.ints(1)), to=_INT32)
    total = new.op("Cast", new.op("Squeeze", new.op("Shape", mask, start=1)), to=_INT32)
    for node in [node for node in graph if node.domain == _STAND_IN]:
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        (query, key, value), (cos, sin) = node.inputs[:3], node.inputs[3:] or (None, None)
        heads, kv_heads = (each.shape[-1] // given["head_size"] for each in (query, key))
        own = [ir.Value(name=f"past_key_values.{given['layer']}.{kind}") for kind in ("key", "value")]
        graph.inputs.extend(own)
        output, *presents = Writer(node).contrib(
            "GroupQueryAttention", 3, query, key, value, *own, last, total, cos, sin,
            num_heads=heads, kv_num_heads=kv_heads, scale=given["scale"], softcap=given["softcap"],
            local_window_size=given["window"] or -1, do_rotary=int(cos is not None),
        )  # fmt: skip
        replace(node, [output])
        for past, present in zip(own, presents, strict=True):
            present.name = past.name.replace("past_key_values", "present")
            pasts.append((past, present, [kv_heads, given["head_size"]]))
    RemoveUnusedNodesPass()(model)


def _drop_idle_reshapes(graph: ir.Graph) -> None:
    """The model splits a tensor into heads, and the kernel takes it whole again."""
    for node in [node for node in graph if node.op_type == "Reshape"]:
        source, shape = node.inputs[0], node.outputs[0].shape
        while (earlier := source.producer()) and earlier.op_type == "Reshape":
            source = earlier.inputs[0]
        both = [list(each or ()) for each in (source.shape, shape)]
        if (
            all(len(each) == 3 and each[0] == 1 and isinstance(each[2], int) for each in both)
            and both[0][2] == both[1][2]
        ):
            replace(node, [source])
