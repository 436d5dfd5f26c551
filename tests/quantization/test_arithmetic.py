import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans

from edgekiln.quantization.int8.candidates import candidates, cost
from edgekiln.quantization.int8.smoothing import Reader, fits, prepared
from edgekiln.quantization.simulate import before_and_after_rounding
from edgekiln.targets.onnx.target import OnnxTarget
from edgekiln.weights.quantized.rounding import IntegerMatmul, compress
from edgekiln.weights.quantized.treatments import INTEGER_MATMULS, Layer, LayerSensitivity, Smoothing
from edgekiln.weights.quantized.vectors import packed

seeds, widths = st.integers(0, 1000), st.sampled_from([17, 24, 32, 96, 128])


def weights(seed, columns, rows=16):
    random = np.random.default_rng(seed)
    return (random.standard_t(4, (rows, columns)) * 10.0 ** random.uniform(-3, 2, (rows, 1))).astype(np.float32)


@given(seeds, widths, st.sampled_from(["channelwise", "blockwise"]))
def test_no_weight_moves_by_more_than_half_a_step(seed, columns, treatment):
    weight = weights(seed, columns)
    weight[3] = 0
    moved = np.abs(compress(weight, treatment).restored() - weight)
    assert (moved <= np.abs(weight).max(1, keepdims=True) / 254 * 1.001).all()


def test_blocks_keep_an_outlier_from_coarsening_its_row():
    weight = np.random.default_rng(0).normal(size=(16, 128)).astype(np.float32)
    weight[:, 0] = 100
    errors = {t: np.abs(compress(weight, t).restored() - weight)[:, 32:].max() for t in ("channelwise", "blockwise")}
    assert errors["blockwise"] < errors["channelwise"] / 20


@pytest.mark.parametrize("bits", [4, 6])
def test_a_palette_is_as_good_as_scikit_learns(bits):
    weight = weights(0, 256, rows=32)
    peaks = np.abs(weight).max(1, keepdims=True)
    theirs = KMeans(1 << bits, random_state=0).fit((weight / peaks).reshape(-1, 1)).inertia_
    scaled = compress(weight, f"lut{bits}")
    assert scaled.codes.max() < 1 << bits == len(scaled.palette)
    assert (((scaled.restored() - weight) / peaks) ** 2).sum() < 1.15 * theirs


@given(seeds, widths, st.sampled_from(INTEGER_MATMULS), st.booleans())
def test_splitting_smoothing_and_rotating_keep_the_product(seed, columns, treatment, smooths):
    weight, (means, multipliers) = weights(seed, columns), np.random.default_rng(seed).uniform(0.8, 1.25, (2, columns))
    smoothing = Smoothing(means=packed(means), multipliers=packed(multipliers)) if smooths else None
    matmul = IntegerMatmul.of(weight, Layer.of("linear", weight.shape, treatment, [1, 5], smoothing=smoothing))
    if matmul.means is not None:
        whole = matmul.offsets + matmul.columns @ matmul.means[matmul.channels]
        assert (np.abs(whole - weight @ matmul.means) < 1e-5 * np.abs(weight).sum(1)).all()
    rest = np.diag(matmul.keep)
    if matmul.rotation is not None:
        assert (matmul.rotation == scipy.linalg.hadamard(len(matmul.rotation))).all()
        rest = (rest.reshape(-1, len(matmul.rotation)) @ matmul.rotation).reshape(rest.shape)
    product = rest @ matmul.weights.restored().T + np.eye(columns)[:, matmul.channels] @ matmul.columns.T
    assert (np.linalg.norm(product.T - weight, axis=1) < 0.06 * np.linalg.norm(weight, axis=1)).all()
    assert np.abs(matmul.weights.codes).max() > 62


@pytest.mark.parametrize("spoil", [lambda x: x + 50, lambda x: x * torch.tensor([100.0] + [1] * 63)])
def test_smoothing_rescues_an_input_that_is_off_centre_or_loud_in_one_channel(spoil):
    torch.manual_seed(0)
    weight, seen, unseen = torch.randn(32, 64), spoil(torch.randn(500, 64)), spoil(torch.randn(50, 64))
    weight[:, 0] /= 100
    errors = []
    for smoothing in (None, prepared([Reader(weight, seen, torch.randn(500, 32))])[1]):
        matmul = IntegerMatmul.of(weight.numpy(), Layer.of("linear", weight.shape, "smoothed7", smoothing=smoothing))
        product = before_and_after_rounding(matmul, unseen)[1].numpy() @ matmul.weights.restored().T
        errors.append(np.linalg.norm(product + (matmul.offsets if smoothing else 0) - (unseen @ weight.T).numpy()))
    assert errors[1] < errors[0] / 4


@pytest.mark.parametrize("treatment", ["smoothed7", "rotated7"])
def test_smoothing_spends_the_room_that_the_limit_on_pairs_leaves(treatment):
    """Its vectors do nothing here, so all that differs is the gain on odd channels."""
    torch.manual_seed(0)
    weight, x, errors = torch.randn(512, 768), torch.randn(200, 768), []
    for smoothing in (None, Smoothing(means=packed(np.zeros(768)), multipliers=packed(np.ones(768)))):
        matmul = IntegerMatmul.of(weight.numpy(), Layer.of("linear", weight.shape, treatment, smoothing=smoothing))
        codes = matmul.weights.codes.astype(int)
        assert np.abs(codes[:, ::2] + codes[:, 1::2]).max() <= 128
        product = before_and_after_rounding(matmul, x)[1].numpy() @ matmul.weights.restored().T
        errors.append(np.linalg.norm(product - (x @ weight.T).numpy()))
    assert errors[1] < 0.97 * errors[0]


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_a_smoothing_that_is_not_finite_does_not_fit(damage):
    sound, damaged = packed(np.ones(4)), packed(np.array([1, damage, 1, 1]))
    assert fits(Smoothing(means=sound, multipliers=sound), 4)
    assert not fits(Smoothing(means=damaged, multipliers=sound), 4)
    assert not fits(Smoothing(means=sound, multipliers=damaged), 4)


def test_a_layer_that_calibration_never_moves_is_left_unscaled():
    _, smoothing = prepared([Reader(torch.ones(16, 16), torch.zeros(5, 16), torch.zeros(5, 16))])
    assert smoothing == Smoothing(means=packed(np.zeros(16)), multipliers=packed(np.ones(16)))


@pytest.mark.parametrize("rows", [1, 7])
@given(seeds, st.sampled_from([17, 30, 768]))
def test_onnxruntimes_signed_kernel_is_exact_on_the_largest_activations(rows, seed, columns):
    weight = weights(seed, columns)
    codes = IntegerMatmul.of(weight, Layer.of("linear", weight.shape, "integer7")).weights.codes.T
    text = '<ir_version: 8, opset_import: ["": 18]> g (uint8[N, K] x) => (int32[N, M] y) { y = MatMulInteger(x, w) }'
    model, x = onnx.parser.parse_model(text), np.full((rows, columns), 255, np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(codes, "w"))
    (product,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert (product == x.astype(int) @ codes).all()


@given(seeds)
def test_candidates_get_dearer_and_better_and_end_in_float(seed):
    random, costs = np.random.default_rng(seed), OnnxTarget.prices["int8"]["linear"]
    layers = {
        f"layer{index}": LayerSensitivity(
            kind="linear",
            shape=[int(random.integers(16, 99)), 32],
            outliers=[0],
            errors={treatment: random.lognormal() for treatment in ("channelwise", *costs)},
        )
        for index in range(5)
    }
    found = candidates(layers, OnnxTarget.prices["int8"])
    spent = [sum(cost(costs[layer.treatment]) * layer.shape[0] for layer in step.choice.values()) for step in found]
    gains = -np.diff([step.error**2 for step in found]) / np.diff(spent)
    assert (np.diff(spent) > 0).all()
    assert (gains > 0).all()
    assert (np.diff(gains) <= 1e-9).all()
    assert [{layer.treatment for layer in found[i].choice.values()} for i in (0, -1)] == [{"integer7"}, {"float"}]
