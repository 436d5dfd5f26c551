"""The variant that rounds inside operators, and the rewrites that let a package pass it."""

from pathlib import Path

import coremltools
import owned
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgekiln.calibration.decisions import Calibration
from edgekiln.targets.coreml.executor.vendor_rounding import OPS
from edgekiln.targets.coreml.program import block_of


@given(st.sampled_from([32, 384, 1536]), st.sampled_from([0, 1]))
def test_the_noise_is_as_large_as_that_of_rounding_each_partial_sum(width, mean):
    x, weight = (torch.randn(2, 48, width, generator=torch.Generator().manual_seed(0)) + mean).half().float()
    summed = torch.zeros(48, 48, dtype=torch.float16)
    for column, row in zip(x.T, weight.T, strict=True):
        summed += (column[:, None] * row).half()
    exact = x @ weight.T
    assert 0.7 < tiny.rel_l2(OPS["linear"](x, weight), exact) / tiny.rel_l2(summed.float(), exact) < 1.4


def test_a_package_fails_it_unless_it_is_hardened(tmp_path, monkeypatch):
    body = "return self.wide(self.spread(frames[0]).tanh())[None]"
    modules = "self.spread, self.wide = nn.Linear(16, 9000), nn.Linear(9000, 16)"
    project = owned.project(tmp_path, body, modules=modules)
    assert project.ship("coreml", "net", "fp16")["verdict"] == "pass"
    monkeypatch.setattr("edgekiln.targets.coreml.build.hardening.hardened", lambda function: function)
    project.build("results/coreml/net_fp16.mlpackage", "coreml_link")
    assert any("with vendor rounding, " in reason for reason in project.ship("coreml", "net", "fp16")["reasons"])
    project.set("graphs.net.coreml.vendor_rounding", False)
    assert project.ship("coreml", "net", "fp16")["verdict"] == "pass"


def test_what_only_qualcomms_npu_rounds_badly_is_neither_refused_nor_rewritten(tmp_path):
    project = owned.project(tmp_path, "return functional.gelu(self.first(frames) / 4 - 3)")
    assert project.ship("coreml", "net", "fp16")["verdict"] == "pass"
    spec = coremltools.utils.load_spec("results/coreml/net_fp16.mlpackage")
    assert "gelu" in {operation.type for operation in block_of(spec.mlProgram.functions["L16"]).operations}


def test_attention_that_lives_in_subnormal_weights_survives_their_flushing(tmp_path):
    """Nearly all weight goes to the first frame, whose value is zero."""
    modules = """
        self.attention = nn.Identity()
        self.attention.forward = lambda scores, values: scores.softmax(-1) @ values
    """
    body = """
        is_first = (torch.arange(frames.shape[1]) == 0).float()
        scores = self.first(frames) @ self.first(frames).mT / 100 + 11 * is_first - 1e4 * (1 - mask[:, None])
        return self.attention(scores, 3000 * frames * (1 - is_first[:, None])) + frames / 100
    """
    report = owned.project(tmp_path, body, modules=modules).ship("coreml", "net", "fp16")
    assert report["verdict"] == "pass" and Calibration.load(Path("results/calibration/mine.json")).raised
