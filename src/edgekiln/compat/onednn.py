"""Has torch multiply large fp32 matrices with oneDNN, on CPUs where its usual library leaves AVX-512 unused.

That library is Intel's MKL, which keeps to AVX2 on AMD's CPUs and there takes twice the time. Both sum in fp32.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from edgekiln.machine import cpu

_FEWEST = 2**22  # Multiplications. A smaller product would not repay the kernel that oneDNN compiles for each shape.


def is_faster() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in cpu()


@contextmanager
def products() -> Iterator[None]:
    """Replaces torch's CPU kernels for matrix products meanwhile. Tracing and autograd see the same operators."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        for name, kernel in {"mm": _mm, "addmm": _addmm, "addmm_": _addmm_, "bmm": _bmm}.items():
            library.impl(name, kernel, "CPU")
    try:
        yield
    finally:
        del library  # This puts torch's own kernels back.


# The forms with `out` are not replaced, and so lead to torch's own kernels and its messages for a wrong shape.
def _mm(x: Tensor, y: Tensor) -> Tensor:
    return _product(x, y) if _is_worth_it(x, y, axes=2) else torch.mm(x, y, out=x.new_empty(0))


def _addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _is_a_large_plain_sum(bias, x, y, beta, alpha):
        return _product(x, y).add_(bias)
    return torch.addmm(bias, x, y, beta=beta, alpha=alpha, out=x.new_empty(0))


def _addmm_(total: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if _is_a_large_plain_sum(total, x, y, beta, alpha):
        return total.add_(_product(x, y))
    return torch.addmm(total, x, y, beta=beta, alpha=alpha, out=total)


def _bmm(x: Tensor, y: Tensor) -> Tensor:
    if _is_worth_it(x, y, axes=3) and len(x) == len(y) > 0:
        return torch.stack([_product(*pair) for pair in zip(x, y, strict=True)])
    return torch.bmm(x, y, out=x.new_empty(0))


def _is_a_large_plain_sum(term: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float) -> bool:
    return beta == alpha == 1 and term.dtype == x.dtype and _is_worth_it(x, y, axes=2)


def _is_worth_it(x: Tensor, y: Tensor, axes: int) -> bool:
    fits = x.dtype == y.dtype == torch.float32 and x.ndim == y.ndim == axes and x.shape[-1] == y.shape[-2]
    return fits and x.shape[-2] * x.shape[-1] * y.shape[-1] >= _FEWEST


def _product(x: Tensor, y: Tensor) -> Tensor:
    # oneDNN has fast kernels for a dense matrix and its transpose, and a very slow one for any other strides.
    weight = y.T if y.is_contiguous() else y.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
