"""Takes the operators of torch's own OpInfo database through each target, without a project around them."""

import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils import _pytree

from edgekiln.errors import KilnError
from edgekiln.graphs.capture import dynamic
from edgekiln.graphs.capture.trace import trace
from edgekiln.graphs.part import Part
from edgekiln.host.release.provenance import Provenance
from edgekiln.weights.tensor_file import Weights
from zoo import stock
from zoo.outcomes import Outcome

# No model runs these for inference on a device: factorisations, special functions, sparse and masked tensors, losses.
_LEFT_OUT = ("linalg.", "special.", "sparse.", "masked.", "signal.", "jiterator", "_", "torch.", "polygamma")
_ALSO = ("linalg.vector_norm", "linalg.norm", "linalg.cross", "linalg.vecdot")
_NO_VALUES = ("empty", "rand", "new_", "_like", "loss", "backward", "dropout", "resize", "sparse")
_RANDOM = "bernoulli cauchy exponential geometric log_normal multinomial normal uniform nn.functional.rrelu".split()


@cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        info.full_name: info
        for info in op_db
        if torch.float32 in info.supported_dtypes("cpu")
        and (info.name in _ALSO or not info.name.startswith(_LEFT_OUT))
        and info.full_name not in ("as_strided.partial_views", "native_batch_norm")  # They read or write other memory.
        and info.name not in _RANDOM
        and not any(word in info.name for word in _NO_VALUES)
    }


def cases(name):
    """Each sample that has real, filled tensors of rank 1 to 5 on both sides, as a module and its inputs."""
    info = database()[name]
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float32):
        leaves, tree = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        first = len(_pytree.tree_leaves(sample.input))
        is_weight = any(word in name for word in ("conv", "_norm", "linear", "prelu"))
        places = [
            i for i, x in enumerate(leaves[: first if is_weight else None]) if _is_plain(x) and x.is_floating_point()
        ]

        def call(*inputs, leaves=leaves, tree=tree, places=places):
            given = dict(enumerate(leaves)) | dict(zip(places, inputs, strict=True))
            x, args, kwargs = _pytree.tree_unflatten(list(given.values()), tree)
            return info.op(x, *args, **kwargs)

        module, inputs = stock.Called(call), tuple(leaves[index].contiguous() for index in places)
        if places and places[0] == 0:
            first_run, second_run = (module(*(x.clone() for x in inputs)) for _ in range(2))
            if first_run and all(map(_is_plain, first_run)) and stock.agree(first_run, second_run):
                yield module, inputs


def _is_plain(x):
    kinds = (torch.float32, torch.int64, torch.int32, torch.bool)
    return (
        isinstance(x, torch.Tensor) and 0 < x.ndim <= 5 and x.numel() and x.dtype in kinds and x.layout == torch.strided
    )


def typical(name):
    """The case with the largest input, or None."""
    return max(cases(name), key=lambda case: min(case[1][0].numel(), 5000), default=None)


def convert(module, inputs, target):
    names = [f"input{index}" for index in range(len(inputs))]

    def forward(**given):
        return {f"output{index}": x for index, x in enumerate(module(*given.values()))}

    def part(_=1):
        return Part(forward, {name: x.clone() for name, x in zip(names, inputs, strict=True)})

    expected = part().forward(**part().inputs)
    with tempfile.TemporaryDirectory() as scratch:
        save_file({}, Path(scratch, "weights"), {"base_prefix": "", "ties": "{}"})
        try:
            runner = _TARGETS[target](module, part, Weights(Path(scratch, "weights")), Path(scratch))
            function, signature = next(iter(runner.functions.items()))
            given = dict(zip(names, inputs, strict=True))
            actual = runner.run(function, {name: given[name].numpy() for name in signature.inputs})
        except KilnError as error:
            return Outcome("refused", str(error).replace(f"{scratch}/", ""))
    return Outcome("right" if stock.agree([actual[name] for name in expected], expected.values()) else "wrong")


def _coreml(module, part, weights, folder):
    from edgekiln.targets.coreml.build.link import Contents, build_package
    from edgekiln.targets.coreml.build.lowering import Lowering
    from edgekiln.targets.coreml.run import open_package

    contents = Contents(
        {"L1": trace(module, part, 1, host_lookup=False)}, weights, {}, Lowering("fp32", False, "iOS18")
    )
    build_package(folder / "op.mlpackage", contents, None, _PROVENANCE)
    return open_package(folder / "op.mlpackage")


def _onnx(module, part, weights, folder):
    from edgekiln.targets.onnx.build.convert import convert
    from edgekiln.targets.onnx.run import OnnxRunner

    dynamic.export(module, part(), None, folder / "op.pt2")
    convert(folder / "op.pt2", 18, folder / "op.onnx")
    return OnnxRunner(folder / "op.onnx")


def _executorch(module, part, weights, folder):
    from edgekiln.targets.executorch.build.lower import lower
    from edgekiln.targets.executorch.build.methods import Methods
    from edgekiln.targets.executorch.run import ProgramRunner

    method = Methods(weights, {}).bind_bucket(trace(module, part, 1, host_lookup=False)).export()
    lower({"L1": method}, "xnnpack", "fp32", _PROVENANCE, folder / "op.pte")
    return ProgramRunner(folder / "op.pte")


_PROVENANCE = Provenance(repository=None, revision=None)
_TARGETS = {"coreml": _coreml, "onnx": _onnx, "executorch": _executorch}
