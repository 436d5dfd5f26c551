"""Products with packed weights, against torch's own."""

import pytest
import torch
from torch.nn import functional

from edgekiln.targets.coreml.executor import spatial
from edgekiln.weights import products


@pytest.mark.parametrize("rows", [1, 37])
def test_a_packed_weight_gives_torchs_product_with_any_number_of_threads(rows):
    torch.manual_seed(rows)
    weight, bias, x = torch.randn(130, 200).half().float(), torch.randn(130), torch.randn(2, rows, 200)
    packed, own_threads = products.packed(weight), torch.get_num_threads()
    if not isinstance(packed, products.PackedWeight):
        pytest.skip("FBGEMM is for x86.")
    results = []
    for threads in (1, 3, own_threads):
        torch.set_num_threads(threads)
        results.append(products.linear(x, packed, bias))
    assert torch.equal(results[0], results[1])
    torch.testing.assert_close(results[0], functional.linear(x, weight, bias), atol=1e-4, rtol=1e-5)
    maps, kernel = x.mT[:, :, None], weight[:, :, None, None]
    convolved = spatial.conv(maps, products.packed(kernel), [1, 1], "valid", [0] * 4, [1, 1], 1, bias)
    torch.testing.assert_close(convolved, functional.conv2d(maps, kernel, bias), atol=1e-4, rtol=1e-5)


def test_an_infinite_weight_is_not_clipped():
    weight = torch.ones(130, 200)
    weight[3, 4] = torch.inf
    assert products.linear(torch.ones(1, 200), products.packed(weight))[0, 3].isinf()
