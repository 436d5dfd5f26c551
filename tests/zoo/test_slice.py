"""A fixed slice of the zoo: each kind of cache and of habit once. `make zoo` has all models on all targets."""

import pytest

from zoo import operators, releases

MODELS = {
    "coreml": "deberta-v2 mobilebert gemma3_text qwen3_5_text mixtral marian fft shifted_windows grid_sample",
    "onnx": "bloom nan_guard",
    "executorch": "conv3d",
}
OPERATORS = "cumsum flip index_put isinf nn.functional.glu nn.functional.unfold scatter_add take_along_dim topk tril"


@pytest.mark.parametrize(("name", "target"), [(name, target) for target in MODELS for name in MODELS[target].split()])
def test_a_release_equals_the_stock_model(tmp_path, name, target):
    outcome = releases.release(name, *releases.prepare(name, tmp_path), target)
    assert outcome.verdict == "right", outcome.reason
    assert bool(outcome.plain) == (name == "qwen3_5_text"), outcome.plain


@pytest.mark.parametrize("name", OPERATORS.split())
def test_an_operator_equals_torch_on_its_own_sample(name):
    outcome = operators.convert(*operators.typical(name), "coreml")
    assert outcome.verdict == "right", outcome.reason
