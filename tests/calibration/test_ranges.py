import pytest
import tiny
import torch
from projects import CALIBRATION

from edgekiln.errors import KilnError


def test_batched_ranges_equal_those_of_the_stock_model_on_each_text_alone(project):
    texts = tiny.texts(4, counts=(10, 11, 12, 12, 3))  # Alike enough to be padded into one batch.
    project.write("data/calibration.txt", "\n".join(texts))
    project.build(CALIBRATION)
    model, seen = tiny.overflowing_model(), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.register_forward_pre_hook(lambda _, x, name=name: seen.setdefault(name, []).append(x[0][0]))
    for text in texts:
        tiny.output(model, text)
    calibration = project.json(CALIBRATION)
    assert calibration["measurements"].keys() == seen.keys()
    for name, rows in seen.items():
        expected = {
            "absmax": torch.cat(rows).abs().max(),
            "rms_min": torch.cat(rows).std(1, correction=0).min(),
        }
        assert calibration["measurements"][name] == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-3)
    assert calibration["decisions"]["embeddings.norm"]["scale"] == 1
    assert calibration["decisions"]["final_norm"]["scale"] >= 64


def test_activations_that_are_not_finite_are_an_error(project):
    tiny.save_source(project / "source", tiny.overflowing_model(gain=3e38))
    with pytest.raises(KilnError, match=r"the input of layers\.1\..* is NaN or infinite"):
        project.build(CALIBRATION)


def test_an_empty_file_is_an_error(project):
    project.write("data/calibration.txt", "\n\n")
    with pytest.raises(KilnError, match=r"data/calibration\.txt: holds no samples"):
        project.build(CALIBRATION)
