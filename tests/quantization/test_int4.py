"""The arithmetic of the int4 recipe."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, strategies

from edgekiln.parity.metrics.divergence import divergence, pooled
from edgekiln.quantization.allocation import Option, allocate
from edgekiln.quantization.int4 import gptq
from edgekiln.tasks.answers import Predictions
from edgekiln.weights.quantized.codes import Coded

seeds = strategies.integers(0, 1000)


def layer(seed, columns=128):
    """Its inputs are correlated, and a few channels are loud."""
    generator = torch.Generator().manual_seed(seed)
    mix = torch.randn(columns, columns, generator=generator) * torch.logspace(0, -1.5, columns)[:, None]
    x = torch.randn(4000, columns, generator=generator) @ mix
    x[:, ::40] *= 10
    return torch.randn(24, columns, generator=generator), x[:2000], x[2000:]


@given(seeds)
def test_packed_codes_come_back(seed):
    codes = np.random.default_rng(seed).integers(-8, 8, (3, 64), np.int8)
    assert np.array_equal(Coded.of(codes, np.ones((3, 2)), 4).scaled().codes, codes)


@given(seeds, strategies.booleans())
def test_a_transform_changes_no_product(seed, is_rotated):
    weight, x, _ = layer(seed)
    transform = gptq.Transform(gptq.multipliers_for([weight], gptq.column_costs([x.T @ x])), is_rotated)
    rotated = transform.input(x)
    torch.testing.assert_close(rotated @ transform.weight(weight).T, x @ weight.T, atol=0.01, rtol=1e-3)
    (moment,) = transform.moments([x.T @ x])
    assert (moment - rotated.T @ rotated).norm() < 1e-4 * moment.norm()


@pytest.mark.parametrize(("block", "tiles"), [(32, 1), (64, 1), (32, 2)])
def test_compensation_beats_rounding_to_nearest_on_unseen_input(block, tiles):
    weight, x, unseen = layer(0)
    coded = gptq.in_4_bits(weight, [part.T @ part for part in x.chunk(tiles, 1)], block)
    blocks = weight.view(24, -1, block)
    steps = blocks.abs().amax(2, keepdim=True) / 7
    nearest = ((blocks / steps).round() * steps).view_as(weight)
    ours, theirs = ((unseen @ (each - weight).T).norm() for each in (torch.tensor(coded.scaled().restored()), nearest))
    assert ours < 0.7 * theirs
    scales = torch.tensor(coded.scales).float()
    assert torch.equal(scales, scales.bfloat16().float()) and scales.min() >= 2**-14


def test_a_dead_input_and_a_row_of_zeros_are_rounded():
    weight, x, _ = layer(0)
    weight[0] = x[:, :70] = 0
    restored = gptq.in_4_bits(weight, [x.T @ x], 32).scaled().restored()
    assert not restored[0].any() and np.abs(restored - weight.numpy()).max() < 1.5


@given(seeds, strategies.floats(1, 2))
def test_a_budget_is_kept_and_nearly_best_spent(seed, room):
    generator = np.random.default_rng(seed)
    sizes, errors = generator.integers(8, 12, 6), generator.random(6) + 0.1
    options = {
        str(i): {"int4_64": Option(17 * n, 1.3 * e), "int4_32": Option(18 * n, e), "int8_row": Option(32 * n, e / 200)}
        for i, (n, e) in enumerate(zip(sizes, errors, strict=True))
    }
    budget = 17 * sizes.sum() * room
    size, error = np.sum([options[name][each] for name, each in allocate(options, budget).items()], 0)
    every = np.array(list(itertools.product(*(own.values() for own in options.values())))).sum(1)
    assert size <= budget and error <= every[every[:, 0] <= budget, 1].min() + errors.max()


@given(seeds)
def test_kl_and_perplexity_are_torchs(seed):
    generator = torch.Generator().manual_seed(seed)
    ours, theirs = torch.randn(2, 40, 9, generator=generator) * 3
    following = torch.randint(9, (39,), generator=generator)
    found = pooled([divergence(Predictions(ours.numpy(), ()), Predictions(theirs.numpy(), following.tolist()))])
    functional = torch.nn.functional
    kl = functional.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean")
    ratio = (functional.cross_entropy(ours[:39], following) - functional.cross_entropy(theirs[:39], following)).exp()
    assert found == pytest.approx({"kl_mean": kl.item(), "perplexity_ratio": ratio.item()}, rel=1e-4)
