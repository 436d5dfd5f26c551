"""Makes ExecuTorch lower faster. The patch to its internals applies to VERSION only."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any
from unittest import mock

VERSION = "1.5.1"

# None of XNNPACK's passes rewrites a graph of only these.
_SETTLED = frozenset(
    {"add", "bmm", "cat", "div", "gelu", "linear", "mul", "neg", "permute_copy", "sigmoid", "slice_copy", "sub"}
    | {"_softmax", "view_copy", "getitem", "rsqrt", "tanh"}
    | {"choose_qparams", "dequantize_per_channel", "dequantize_per_tensor", "quantize_per_tensor"}
    | {"dequantize_per_channel_group", "pow"}
)


@contextmanager
def fewer_passes() -> Iterator[None]:
    """Each of 17 passes traces each partition again, even if it has nothing to change. That is half of all the time."""
    from executorch.backends.xnnpack import _passes

    if version("executorch").partition("+")[0] != VERSION:
        yield
        return
    transform = _passes.XNNPACKPassManager.transform

    def needed_only(manager: Any) -> Any:
        nodes = [node for node in manager.exported_program.graph.nodes if node.op == "call_function"]
        names = [node.target.__name__.split(".")[-2:][0] for node in nodes]
        is_narrow = all(len(node.args[0]) <= 4 for node, name in zip(nodes, names, strict=True) if name == "cat")
        if is_narrow and _SETTLED.issuperset(names):
            manager.passes = []
        return transform(manager)

    with mock.patch.object(_passes.XNNPACKPassManager, "transform", needed_only):
        yield
