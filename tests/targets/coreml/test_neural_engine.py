"""Each rule of the static check, on a program that breaks it."""

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from edgekiln.targets.coreml.neural_engine import review


def ones(*shape):
    return np.ones(shape, np.float16)


def reviewed(build, shape=(1, 4), peak=1.0):
    program = mb.program([mb.TensorSpec(shape, types.fp16)], opset_version=ct.target.iOS18)(lambda x: build(x))
    options = {"pass_pipeline": ct.PassPipeline.EMPTY, "compute_precision": ct.precision.FLOAT32}
    spec = ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True, **options).get_spec()
    spec.description.functions.add(name="main", input=spec.description.input)
    return review(spec, {"a.fc": peak})["main"]


def linear(x, weight=None):
    return mb.linear(x=x, weight=ones(4, 4) if weight is None else weight, bias=ones(4), name="in_a_fc__y")


def compressed(blocks):
    return lambda x: linear(x, mb.constexpr_blockwise_shift_scale(data=np.ones((4, 4), np.int8), scale=ones(4, blocks)))


@pytest.mark.parametrize("build", [linear, compressed(1)])
def test_a_plain_program_has_no_known_blocker(build):
    assert reviewed(build).model_dump() == {"verdict": "no known blocker", "blockers": [], "warnings": []}


@pytest.mark.parametrize(
    ("build", "blocker"),
    [(lambda x: mb.tanh(x=mb.cast(x=x, dtype="fp32")), "fp32 compute"), (compressed(2), "blockwise scales")],
)
def test_a_blocker(build, blocker):
    found = reviewed(build)
    assert (found.verdict, [blocker in each for each in found.blockers]) == ("blocked", [True])


@pytest.mark.parametrize(
    ("build", "settings", "warning"),
    [
        (lambda x: mb.add(x=mb.cast(x=x, dtype="int32"), y=1), {}, "integer arithmetic"),
        (lambda x: mb.gather(x=x, indices=[0, 0], axis=1), {}, "a gather"),
        (lambda x: mb.scatter(data=x, indices=[0], updates=ones(1, 4)), {}, "a scatter"),
        (linear, {"shape": (1, 1, 1, 2, 4)}, "a linear layer on rank 5 in a.fc"),
        (lambda x: mb.tanh(x=x), {"shape": (1, 20_000)}, "width or height above 16,384"),
        (lambda x: mb.tanh(x=x), {"shape": (1, 70_000, 1, 1)}, "more than 65,536 channels"),
        (linear, {"peak": 40_000}, "products that may reach 32,768, where an M1 overflows, in a.fc"),
        (linear, {"peak": 70_000}, "values beyond fp16 in a.fc"),
        (lambda x: mb.slice_by_index(x=linear(x), begin=[0, 2], end=[1, 4]), {"peak": 5000}, "an offset slice"),
        (lambda x: mb.split(x=linear(x), num_splits=2, axis=1), {"peak": 5000}, "an offset slice"),
    ],
)
def test_a_warning(build, settings, warning):
    found = reviewed(build, **settings)
    assert (found.verdict, [warning in each for each in found.warnings]) == ("no known blocker", [True])
