"""Flushes fp16's subnormals to zero, as some hardware does, without a second copy of the weights."""

import torch
from torch import Tensor

_LARGEST = 2.0**-14 - 2.0**-24


def flushed(tensor: Tensor) -> Tensor:
    return torch.nn.functional.hardshrink(tensor, _LARGEST)


class SharedWeights:
    """Few weights are subnormal, so those few are overwritten whenever the other kind of executor takes its turn."""

    def __init__(self) -> None:
        self._tensors: dict[object, Tensor] = {}
        self._differences: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []  # A flat view, places, and both values.
        self._is_flushed = False

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __getitem__(self, key: object) -> Tensor:
        return self._tensors[key]

    def add(self, key: object, exact: Tensor, when_flushed: Tensor) -> None:
        self.flush(False)
        self._tensors[key] = exact = exact.contiguous()
        flat, other = exact.view(-1), when_flushed.reshape(-1)
        if len(places := torch.from_numpy((flat.numpy() != other.numpy()).nonzero()[0])):
            self._differences.append((flat, places, flat[places], other[places]))

    def flush(self, is_on: bool) -> None:
        for flat, places, exact, other in self._differences if is_on != self._is_flushed else ():
            flat.index_copy_(0, places, other if is_on else exact)
        self._is_flushed = is_on
