"""Each op of the executor, in a saved package, against coremltools' own value inference or torch."""

from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from torch.nn import functional

from edgekiln.errors import KilnError
from edgekiln.targets.coreml.executor import Executor
from edgekiln.targets.coreml.executor.ops import OPS
from edgekiln.targets.coreml.program import SPEC, block_of, parse

RANDOM = np.random.default_rng(0)
PATH = Path("op.mlpackage")


def floats(*shape):
    return RANDOM.uniform(-2, 2, shape).astype(np.float32)


X, Y, KERNEL, BIAS = floats(2, 4, 6), floats(4, 6), floats(6, 2, 3), floats(6)
POSITIVE = np.abs(X) + 0.1
UNARY = ["abs", "cos", "erf", "exp", "gelu", "identity", "relu", "sigmoid", "sin", "square", "tanh"]
UNARY += ["ceil", "floor", "sign", "atan", "cosh", "exp2", "round", "sinh", "softsign", "tan"]
ORDER = X.argsort(1).astype(np.int32)
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
CASES = [
    *((op, X, {}) for op in UNARY),
    *((op, POSITIVE, {}) for op in ("log", "rsqrt", "sqrt", "inverse")),
    *((op, X, {"y": Y}) for op in ("add", "sub", "mul", "real_div", "maximum", "minimum", "floor_div")),
    *((op, X.round(), {"y": Y.round()}) for op in COMPARISONS),
    *((op, X, lambda x: {"x": mb.greater(x=x, y=0.0), "y": X[0] < X}) for op in ("logical_and", "logical_or")),
    ("logical_not", X, lambda x: {"x": mb.greater(x=x, y=0.0)}),
    *((op, X, {"axis": 1, "keep_dims": True}) for op in ("reduce_argmax", "reduce_argmin")),
    ("topk", X, {"k": 2, "axis": 1}),
    ("cumsum", X, {"axis": 1, "reverse": True}),
    ("reverse", X, {"axes": [1]}),
    ("gather_along_axis", X, {"indices": X.argsort(1).astype(np.int32), "axis": 1}),
    *((f"reduce_{op}", X, {"axes": [0, -1], "keep_dims": True}) for op in ("max", "min", "mean", "sum", "l2_norm")),
    ("reduce_sum", X, {"axes": [1]}),
    *((f"reduce_{op}", POSITIVE, {"axes": [0, -1]}) for op in ("prod", "l1_norm", "log_sum", "sum_square")),
    *((op, X / 3, {}) for op in ("acos", "asin", "atanh")),
    *((op, X, {"alpha": 0.3, "beta": 0.8}) for op in ("clamped_relu", "linear_activation", "scaled_tanh")),
    ("logical_xor", X, lambda x: {"x": mb.greater(x=x, y=0.0), "y": X[0] < X}),
    ("mod", X, {"y": Y}),
    ("threshold", X, {"alpha": 0.5}),
    ("softplus_parametric", X, {"alpha": floats(4), "beta": floats(4)}),
    ("argsort", X, {"axis": 1}),
    ("band_part", Y, {"lower": 1, "upper": 2}),
    ("non_zero", X.round(), {}),
    ("slice_by_size", X, {"begin": [1, 1, 2], "size": [1, -1, 3]}),
    ("slice_update", X, {"update": floats(1, 2, 3), "begin": [1, 1, 0], "end": [2, 3, 6], "stride": [1, 1, 2]}),
    ("scatter_along_axis", X, lambda x: {"data": x, "indices": ORDER, "updates": -X, "axis": 1, "mode": "update"}),
    ("scaled_dot_product_attention", X, lambda x: {"query": x, "key": X + 1, "value": -X}),
    ("einsum", X, lambda x: {"values": (x, X.transpose(2, 1, 0).repeat(3, 2)), "equation": "chw,whu->chu"}),
    ("fill_like", X, lambda x: {"ref_tensor": x, "value": 3.0}),
    ("fill", X, lambda x: {"shape": mb.shape(x=x), "value": 3.0}),
    ("range_1d", X, lambda x: {"start": 1, "end": mb.reduce_max(x=mb.shape(x=x)), "step": 2}),
    ("pow", POSITIVE, {"y": Y}),
    ("rsqrt", POSITIVE, {"epsilon": 0.5}),
    ("cast", X * 3, {"dtype": "int32"}),
    ("clip", X, {"alpha": -0.5, "beta": 1.0}),
    ("gelu", X, {"mode": "TANH_APPROXIMATION"}),
    ("gelu", X, {"mode": "SIGMOID_APPROXIMATION"}),
    ("reduce_log_sum_exp", X, {"axes": [-1]}),
    ("sigmoid_hard", X * 3, {"alpha": 0.3, "beta": 0.4}),
    ("thresholded_relu", X, {"alpha": 0.5}),
    ("leaky_relu", X, {"alpha": 0.2}),
    ("softmax", X, {"axis": 1}),
    ("linear", X, {"weight": Y, "bias": floats(4)}),
    ("matmul", X, {"y": Y, "transpose_y": True}),
    ("matmul", X, {"y": Y, "transpose_x": True}),
    ("layer_norm", X, {"axes": [-1], "gamma": BIAS, "beta": BIAS, "epsilon": 0.1}),
    ("layer_norm", X, {"axes": [1]}),
    ("shape", X, {}),
    ("reshape", X, {"shape": [4, -1, 3]}),
    ("transpose", X, {"perm": [2, 0, 1]}),
    ("expand_dims", X, {"axes": [0, -1]}),
    ("squeeze", X[:1, :, :1], {"axes": [-1]}),
    ("tile", X, {"reps": [1, 2, 3]}),
    ("split", X, {"num_splits": 3, "axis": -1}),
    ("split", X, {"split_sizes": [1, 3], "axis": 1}),
    ("gather", X, {"indices": np.int32([[3, 0], [1, 1]]), "axis": 1}),
    ("pad", X, {"pad": [1, 0, 2, 3], "constant_val": 5.0}),
    ("pad", X, {"pad": [0, 0, 2, 1], "mode": "reflect"}),
    (
        "slice_by_index",
        X,
        {"begin": [1, 1, -4], "end": [2, 0, 6], "stride": [1, 1, 2], "end_mask": [False, True, False]},
    ),
    (
        "slice_by_index",
        X,
        {"begin": [1, 3, 0], "end": [2, 0, 6], "stride": [1, -1, 1], "squeeze_mask": [True, False, False]},
    ),
    ("concat", X, lambda x: {"values": [x, X + 1], "axis": 1}),
    ("stack", X, lambda x: {"values": [x, X + 1], "axis": 2}),
    ("select", X, lambda x: {"cond": X > 0, "a": x, "b": X * 9}),
]
T = torch.from_numpy
STATISTICS = {"mean": floats(4), "variance": floats(4) ** 2, "gamma": floats(4), "beta": floats(4)}
POOL = {"kernel_sizes": [3], "strides": [2], "pad_type": "custom", "pad": [1, 1]}
SAMPLING = {"sampling_mode": "bilinear", "padding_mode": "constant", "padding_value": 0.0, "align_corners": True}
SAMPLING |= {"coordinates_mode": "normalized_minus_one_to_one"}
GRID, TURN = floats(1, 3, 3, 2) / 1.5, np.float32([[0, 1, 0, 1, 0, 0]])


def image(**arguments):
    return lambda x: {"x": mb.expand_dims(x=x, axes=[0])} | arguments


def recurrent(op, layer):
    """torch orders an LSTM's gates input, forget, cell, output."""
    held = {name: tensor.detach().numpy() for name, tensor in layer.named_parameters()}
    rows = np.arange(12).reshape(4, 3)[[0, 1, 3, 2]].ravel() if op == "lstm" else np.arange(3)
    given = {"output_sequence": True, "direction": "bidirectional" if layer.bidirectional else "forward"}
    for theirs, ours in [("", ""), ("_reverse", "_back")][: 1 + layer.bidirectional]:
        given |= {f"weight_{kind}{ours}": held[f"weight_{kind}_l0{theirs}"][rows] for kind in ("ih", "hh")}
        given[f"bias{ours}"] = (held[f"bias_ih_l0{theirs}"] + held[f"bias_hh_l0{theirs}"])[rows]
    zeros = np.zeros((4, 3 + 3 * layer.bidirectional), np.float32)
    given |= {"initial_h": zeros} | ({"initial_c": zeros} if op == "lstm" else {})
    return op, given, lambda x: layer(x)[0].detach()


def through_int8(x):
    return {"input": mb.quantize(input=x, scale=0.01, zero_point=np.int8(3), output_dtype="int8"), "scale": 0.01}


# coremltools infers no values for these, or ignores `interleave` when it does.
TORCH_CASES = [
    recurrent("lstm", torch.nn.LSTM(6, 3, bidirectional=True)),
    recurrent("rnn", torch.nn.RNN(6, 3)),
    ("dequantize", through_int8, lambda x: torch.fake_quantize_per_tensor_affine(x, 0.01, 3, -128, 127) + 0.03),
    ("instance_norm", {}, lambda x: functional.layer_norm(x, [6])),
    ("crop", {"crop_height": [1, 0], "crop_width": [2, 1]}, lambda x: x[:, 1:, 2:-1]),
    (
        "resample",
        image(coordinates=GRID, **SAMPLING),
        lambda x: functional.grid_sample(x[None], T(GRID), align_corners=True),
    ),
    ("affine", image(transform_matrix=TURN, output_height=6, output_width=4, **SAMPLING), lambda x: x[None].mT),
    (
        "resize_bilinear",
        image(target_size_height=7, target_size_width=11, sampling_mode="STRICT_ALIGN_CORNERS"),
        lambda x: functional.interpolate(x[None], (7, 11), mode="bilinear", align_corners=True),
    ),
    (
        "one_hot",
        lambda x: {"indices": mb.reduce_argmax(x=x), "one_hot_vector_size": 6},
        lambda x: functional.one_hot(x.argmax(-1), 6),
    ),
    (
        "scatter",
        lambda x: {"data": x, "indices": np.int32([3, 3]), "updates": X[:, :2], "axis": 1, "mode": "add"},
        lambda x: x.index_add(1, torch.tensor([3, 3]), x[:, :2]),
    ),
    (
        "scatter_nd",
        lambda x: {"data": x, "indices": np.int32([[1, 2]]), "updates": Y[:1], "mode": "update"},
        lambda x: x.index_put((torch.tensor([1]), torch.tensor([2])), T(Y[:1])),
    ),
    ("gather", {"indices": np.int32([[3], [1]]), "axis": 1, "batch_dims": 1}, lambda x: x[[0, 1], [3, 1]][:, None]),
    ("concat", lambda x: {"values": [x, X], "axis": -1, "interleave": True}, lambda x: x.repeat_interleave(2, -1)),
    ("softplus", {}, lambda x: x.exp().log1p()),
    ("relu6", lambda x: {"x": mb.mul(x=x, y=5.0)}, lambda x: functional.relu6(x * 5)),
    ("elu", {"alpha": 0.5}, lambda x: torch.where(x > 0, x, 0.5 * x.expm1())),
    ("max_pool", POOL | {"ceil_mode": True}, lambda x: functional.max_pool1d(x, 3, 2, 1, ceil_mode=True)),
    ("avg_pool", POOL, lambda x: functional.avg_pool1d(x, 3, 2, 1)),
    (
        "avg_pool",
        POOL | {"exclude_padding_from_average": True},
        lambda x: functional.avg_pool1d(x, 3, 2, 1, count_include_pad=False),
    ),
    (
        "conv_transpose",
        {"weight": KERNEL[:4], "pad_type": "custom", "pad": [1, 1], "strides": [2]},
        lambda x: functional.conv_transpose1d(x, T(KERNEL[:4]), stride=2, padding=1),
    ),
    (
        "upsample_nearest_neighbor",
        {"scale_factor_height": 2, "scale_factor_width": 3},
        lambda x: x.repeat_interleave(2, -2).repeat_interleave(3, -1),
    ),
    (
        "upsample_bilinear",
        {"scale_factor_height": 1.6, "scale_factor_width": 2.0, "align_corners": False},
        lambda x: functional.interpolate(x[None], (6, 12), mode="bilinear")[0],
    ),
    (
        "pixel_shuffle",
        lambda x: {"x": mb.reshape(x=x, shape=[1, 4, 2, 6]), "upscale_factor": 2},
        lambda x: x.reshape(2, 2, 2, 6).permute(2, 0, 3, 1).reshape(1, 1, 4, 12),
    ),
    (
        "pixel_unshuffle",
        lambda x: {"x": mb.reshape(x=x, shape=[2, 1, 4, 6]), "downscale_factor": np.uint32(2)},
        lambda x: x.reshape(2, 2, 2, 3, 2).permute(0, 2, 4, 1, 3).reshape(2, 4, 2, 3),
    ),
    ("gather_nd", {"indices": np.int32([[1, 3], [0, 2]])}, lambda x: torch.stack([x[1, 3], x[0, 2]])),
    ("prelu", {"alpha": np.full(4, 0.3, np.float32)}, lambda x: torch.where(x > 0, x, x * 0.3)),
    ("silu", {}, lambda x: x / (1 + (-x).exp())),
    ("batch_norm", STATISTICS, lambda x: functional.batch_norm(x, *map(T, STATISTICS.values()))),
    (
        "conv",
        {"weight": KERNEL, "groups": 2, "bias": BIAS},
        lambda x: functional.conv1d(x, T(KERNEL), T(BIAS), groups=2),
    ),
    (
        "conv",
        {"weight": KERNEL, "groups": 2, "pad_type": "same", "dilations": [2]},
        lambda x: functional.conv1d(x, T(KERNEL), padding="same", dilation=2, groups=2),
    ),
    (
        "conv",
        {"weight": KERNEL, "groups": 2, "pad_type": "custom", "pad": [2, 0], "strides": [2]},
        lambda x: functional.conv1d(functional.pad(x, (2, 0)), T(KERNEL), stride=2, groups=2),
    ),
]


def save(build, x):
    dtype = types.fp16 if x.dtype == np.float16 else types.fp32
    program = mb.program([mb.TensorSpec(x.shape, dtype)], opset_version=ct.target.iOS18)(build)
    options = {"pass_pipeline": ct.PassPipeline.EMPTY, "compute_precision": ct.precision.FLOAT32}
    ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True, **options).save(str(PATH))


def apply(op, x, arguments):
    result = getattr(mb, op)(**(arguments(x) if callable(arguments) else {"x": x} | arguments))
    return list(result) if isinstance(result, list | tuple) else [result]


def run(x, hook=None, **options):
    return list(Executor(PATH, **options).run("main", {"x": x}, hook).values())


@pytest.mark.parametrize(("op", "x", "arguments"), CASES, ids=[case[0] for case in CASES])
def test_an_op_equals_coremltools_value_inference(op, x, arguments):
    expected, constant = [], x

    def build(x):
        expected.extend(result.val for result in apply(op, constant, arguments))
        results = apply(op, x, arguments)
        return [mb.cast(x=result, dtype="fp32") if result.dtype == types.bool else result for result in results]

    save(build, x)
    for actual, value in zip(run(x), expected, strict=True):
        assert actual.shape == value.shape
        np.testing.assert_allclose(actual, value, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("op", "arguments", "oracle"), TORCH_CASES, ids=[case[0] for case in TORCH_CASES])
def test_an_op_equals_torch(op, arguments, oracle):
    save(lambda x: apply(op, x, arguments), X)
    np.testing.assert_allclose(run(X)[0], oracle(T(X)), rtol=1e-5, atol=1e-5)


def test_every_op_has_a_case():
    in_test_compress = {"constexpr_blockwise_shift_scale", "constexpr_lut_to_dense"}
    assert {case[0] for case in CASES + TORCH_CASES} | in_test_compress | {"quantize"} == set(OPS)


def test_each_op_is_rounded_overflows_and_flushes_as_fp16():
    x, seen = np.float16([300, 0.002, 1.001, np.nan]), []
    save(lambda x: mb.sqrt(x=mb.mul(x=x, y=x, name="squared")), x)
    with np.errstate(over="ignore"):
        expected = np.sqrt(x * x)
    assert np.isinf(expected[0])
    np.testing.assert_array_equal(run(x, lambda op, name, value: seen.append((op, name)))[0], expected)
    np.testing.assert_array_equal(run(x, flush_subnormals=True)[0], expected * np.float16([1, 0, 1, 1]))
    assert [op for op, _ in seen] == ["mul", "sqrt"]
    assert seen[0][1] == "squared"


def test_executors_that_share_weights_each_see_their_own_subnormals():
    weight = np.full((16, 4), 2.0**-15, np.float16)
    x = np.full((1, 4), 1024, np.float16)
    save(lambda x: mb.linear(x=x, weight=weight), x)
    exact = Executor(PATH)
    turns = [each.run("main", {"x": x}).popitem()[1].max() for each in (exact.twin(flushes=True), exact) * 2]
    assert turns == [0, 0.125, 0, 0.125]


@pytest.mark.parametrize("op", ["add", "sub", "mul", "real_div"])
def test_fp16_arithmetic_is_numpys_to_the_bit(op):
    x, y = (RANDOM.integers(0, 2**16, 4096).astype(np.uint16).view(np.float16) for _ in range(2))
    save(lambda x: getattr(mb, op)(x=mb.square(x=x), y=y), x)
    with np.errstate(all="ignore"):
        expected = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "real_div": np.divide}[op](x * x, y)
    np.testing.assert_array_equal(run(x)[0], expected)


@pytest.mark.parametrize("first", [1.0, np.inf])
def test_an_fp16_product_is_summed_in_fp32_and_keeps_an_infinite_weight(first):
    x, weight, bias = np.float16(floats(2, 700, 3) / 8), np.float16(floats(5, 700)), np.float16(floats(5))
    weight[0, 0] = first

    def both(x):
        linear = mb.linear(x=mb.transpose(x=x, perm=[0, 2, 1]), weight=weight, bias=bias)
        return mb.transpose(x=linear, perm=[0, 2, 1]), mb.conv(x=x, weight=weight[..., None], bias=bias)

    save(both, x)
    for actual in run(x):
        np.testing.assert_allclose(actual, weight.astype(float) @ x + bias[:, None], rtol=2**-11, atol=1e-5)


def test_an_unknown_op_is_refused_by_name():
    save(lambda x: mb.random_normal(shape=mb.shape(x=x)), X)
    with pytest.raises(KilnError, match="does not know the op random_normal"):
        run(X)


def test_declared_shapes_are_checked():
    save(lambda x: mb.relu(x=x), X)
    with pytest.raises(KilnError, match=r"input x is \[4, 6\], but the package declares \[2, 4, 6\]"):
        run(Y)
    spec = parse(PATH / SPEC)
    block_of(spec.mlProgram.functions["main"]).operations[-1].outputs[0].type.tensorType.dimensions[0].constant.size = 3
    (PATH / SPEC).write_bytes(spec.SerializeToString())
    with pytest.raises(KilnError, match=r"relu .* declares \[3, 4, 6\]"):
        run(X)
