"""Defines a template: a lowered program with holes where its weights go."""

import hashlib
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from pydantic import BaseModel

from edgekiln.documents import Document
from edgekiln.targets.executorch.build.convolutions import derived_tensors
from edgekiln.targets.executorch.build.layers import CodedLinear
from edgekiln.targets.executorch.build.methods import Bound
from edgekiln.targets.executorch.description import Description

PROGRAM, BINDINGS = "program.bin", "bindings.json"


class Hole(BaseModel):
    start: int
    size: int
    tensor: str  # The key of `Bindings.tensors` that fills it.
    layout: str
    key: str | None  # A delegate finds it by this SHA-256 of its bytes.


class Bindings(Document):
    obstacle: str | None = None  # Why there is no template, if there is none.
    tensors: dict[str, list[str]] = {}  # By the hash of a placeholder, the names of the tensors that it stood for.
    holes: list[Hole] = []  # In the file's order.
    description: Description | None = None
    room: int = 0


def tensors_of(methods: Mapping[str, Bound]) -> dict[str, np.ndarray]:
    """Gives each tensor as the program stores it, which for some is not as the graph has it."""
    found: dict[str, np.ndarray] = {}
    for method, bound in methods.items():
        module = bound.module
        own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
        own |= derived_tensors(module)
        for path, layer in module.named_modules(remove_duplicate=False):
            if isinstance(layer, CodedLinear):
                own |= {f"{path}.{name}": tensor for name, tensor in layer.as_stored().items()}
        found |= {f"{method}/{name}": _as_array(tensor) for name, tensor in own.items()}
    return found


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bf16, and only the bytes matter."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def layouts(tensor: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Views of a tensor in each order that XNNPACK may store it in."""
    yield "plain", tensor
    if tensor.ndim == 2:
        yield "transposed", tensor.T
    if tensor.ndim in (3, 4):
        yield "channels_last", np.moveaxis(tensor, 1, -1)
        yield "depthwise", np.moveaxis(tensor, 0, -1)


def sha256_of(tensor: np.ndarray) -> str:
    return hashlib.sha256(bytes_of(tensor)).hexdigest()


def bytes_of(tensor: np.ndarray) -> memoryview:
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data
