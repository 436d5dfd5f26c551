"""Products through oneDNN are torch's own, whatever the strides and the number of threads."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

from edgekiln.compat import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")

PRODUCTS = {
    "plain": lambda x, y: x @ y,
    "transposed": lambda x, y: x.T @ y.T,
    "with gaps": lambda x, y: x[::2, 8:] @ y[8:, ::2],
    "expanded": lambda x, y: x[:1].expand_as(x) @ y[:, :1].expand_as(y),
    "linear": lambda x, y: functional.linear(x.view(2, -1, 320), y, y[0]),
    "added to a matrix": lambda x, y: x.addmm(x, y),
    "added in place": lambda x, y: x.addmm_(y.T, y),
    "batched": lambda x, y: x.view(2, -1, 320) @ y.view(2, -1, 320).mT,
    "gradient": lambda x, y: torch.autograd.grad((x.requires_grad_() @ y).square().sum(), x)[0],
}
LEFT_TO_TORCH = {
    "small": lambda x, y: x[:2] @ y,
    "small, in place": lambda x, y: x[:2].addmm_(y[:2], y),
    "small gradient": lambda x, y: torch.autograd.grad((x.requires_grad_()[:2] @ y).square().sum(), x)[0],
    "scaled": lambda x, y: x.addmm(x, y, beta=0.5, alpha=2),
    "in fp64": lambda x, y: x.double() @ y.double(),
    "no batch": lambda x, y: torch.bmm(x[None][:0], y[None][:0]),
}


def drawn():
    return torch.randn(2, 320, 320, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.mark.parametrize("name", PRODUCTS | LEFT_TO_TORCH)
def test_a_product_is_torchs_own(name):
    product = (PRODUCTS | LEFT_TO_TORCH)[name]
    with mock.patch.object(onednn, "_product", wraps=onednn._product) as taken:
        with onednn.products():
            actual = product(*drawn())
        assert taken.called == (name in PRODUCTS)
        taken.reset_mock()
        expected = product(*drawn())
        assert not taken.called
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual - expected).norm() <= 2e-6 * expected.norm()


@pytest.mark.parametrize("rows", [8, 256])
def test_the_threads_change_no_bit(rows):
    x, y, own, results = torch.randn(rows, 4096), torch.randn(4096, 512), torch.get_num_threads(), []
    with onednn.products():
        for threads in (1, 2, 8, own):
            torch.set_num_threads(threads)
            results.append(x @ y)
    assert all(torch.equal(results[0], each) for each in results)


def test_a_wrong_shape_gets_torchs_message():
    x, y = drawn()
    with onednn.products(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        x @ y[1:]
