"""Defines how a user describes the inputs of a module."""

from collections.abc import Sequence

import torch

from edgekiln.errors import KilnError
from edgekiln.host.tensors import BATCH, LENGTH


class Input:
    """Each axis is a number, "batch" (the first only), or the name of one that varies, such as "length" or "width"."""

    def __init__(self, *shape: int | str, dtype: str | torch.dtype = "float32") -> None:
        named = [axis for axis in shape if not isinstance(axis, int)]
        if not shape or BATCH in shape[1:] or not all(isinstance(axis, str) and axis.isidentifier() for axis in named):
            raise KilnError(f'Input{shape}: each axis must be a number or a name, and only the first may be "batch".')
        self.shape, self.dtype = shape, _dtype(dtype)


class Mask(Input):
    """An input that the host fills: [batch, *axes], with 1 on real positions and 0 on padding.

    An artifact takes it as float32, and the module gets it as `dtype`.
    """

    def __init__(self, dtype: str | torch.dtype = "float32", *, axes: str | Sequence[str] = LENGTH) -> None:
        super().__init__(BATCH, *([axes] if isinstance(axes, str) else axes))
        self.given_as = _dtype(dtype)


def _dtype(given: str | torch.dtype) -> torch.dtype:
    found = getattr(torch, given, None) if isinstance(given, str) else given
    if not isinstance(found, torch.dtype) or (found.is_floating_point and found != torch.float32):
        raise KilnError(f"Input(dtype={given!r}): use float32, bool or an integer type. The recipe sets the precision.")
    return found
