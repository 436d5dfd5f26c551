"""Decides which operators a graph keeps, and breaks the others down while it is captured.

A decomposition is a plain torch function with its operator's arguments. It gives NotImplemented for a case that it
leaves alone. What has none here goes through torch's own tables, down to Core ATen.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgekiln.graphs.capture.canonical import SPELLINGS
from edgekiln.graphs.capture.guards import FINITE_TESTS
from edgekiln.graphs.decompositions.layers import LAYERS
from edgekiln.graphs.decompositions.operators import OPERATORS
from edgekiln.graphs.decompositions.recurrent import RECURRENT
from edgekiln.graphs.decompositions.spatial import SPATIAL

# By an operator's name, with or without its overload.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = OPERATORS | SPATIAL | LAYERS | RECURRENT
# Every target has these. Those outside Core ATen stay whole because calibration, quantization and the rewrites for
# fp16 look for them, or because a fused kernel is faster.
EVERYDAY = frozenset(
    """
    abs add addmm amax amin avg_pool1d avg_pool2d avg_pool3d batch_norm bmm cat chunk clamp clamp_max clamp_min conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cos div embedding eq exp expand ge gelu gt
    hardsigmoid hardswish hardtanh layer_norm le leaky_relu linalg_vector_norm linear log log_sigmoid log_softmax
    logaddexp logsumexp lt masked_fill matmul max_pool1d max_pool2d max_pool3d maximum mean minimum mish mm mul ne neg
    pad permute pixel_shuffle pixel_unshuffle pow prelu reflection_pad1d reflection_pad2d reflection_pad3d relu relu6
    repeat replication_pad1d replication_pad2d replication_pad3d rms_norm rsqrt rsub select sigmoid silu sin slice
    softmax softplus split split_with_sizes sqrt squeeze stack sub sum tanh transpose unbind unsqueeze where
    """.split()
)
# Targets have these too, and torch's tables would reach them by a detour or not at all.
_WHOLE = frozenset({"cumsum", "grid_sampler", "item", "is_nonzero", "equal", "allclose", *FINITE_TESTS})


def decomposed(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Gives the result by way of other operators, or NotImplemented if a graph should hold this one."""
    name = op.__name__.partition(".")[0]
    if op.namespace == "prims":  # The tables are partly written in these.
        return op.prim_impl(*args, **kwargs)
    own = DECOMPOSITIONS.get(op.__name__) or DECOMPOSITIONS.get(name)
    if own and (result := own(*args, **kwargs)) is not NotImplemented:
        return result
    is_kept = name in EVERYDAY or name in _WHOLE or name in SPELLINGS or name.endswith("dropout")
    is_core = torch.Tag.core in op.tags and "native_" not in name  # Those also give statistics, which no target does.
    return NotImplemented if is_kept or is_core else by_torch(op, args, kwargs)


def by_torch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    from torch._decomp import decomposition_table

    if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    return decomposition_table[op](*args, **kwargs) if op in decomposition_table else NotImplemented


def has_data_dependent_shape(op: Any, args: Sequence[Any], is_live: Callable[[Tensor], bool]) -> bool:
    if op.__name__ == "index.Tensor":
        return any(index is not None and index.dtype == torch.bool and is_live(index) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags
