"""A user's own module answers in a release as it does in torch, or is refused for the true reason."""

import runpy

import numpy as np
import owned
import pytest
import tiny
import torch
from projects import APP

import edgekiln.host
from edgekiln.errors import KilnError

REFRESHING = """
self.register_buffer("spread", torch.ones(16))
self.register_buffer("inverse", torch.ones(16), persistent=False)
self.floor = 0.0
def refresh(module, _):
    module.inverse, module.floor = 1 / module.spread, float(module.spread.min())
self.register_load_state_dict_post_hook(refresh)
"""


def shipped(project, target="onnx", recipe="fp32"):
    report = project.ship(target, "net", recipe)
    assert report["reasons"] == []
    return edgekiln.host.load(APP)


def without_buckets(project):
    project.set("graphs.net", {"model": "mine"})
    project.set("releases", {})


@torch.no_grad()
def in_torch(frames):
    """The oracle: the module loaded as its user loads it."""
    net = runpy.run_path("model.py")["Net"]()
    net.load_state_dict(torch.load("checkpoints/step_1.pt"))
    return net.eval()(torch.tensor(frames)[None], torch.ones(1, len(frames)))


@pytest.mark.parametrize("target", ["onnx", "coreml"])
def test_what_a_loading_hook_works_out_is_shipped_and_follows_the_checkpoint(tmp_path, target):
    project = owned.project(tmp_path, "return self.first(frames * self.inverse) + self.floor", modules=REFRESHING)
    for factor in (1, 3):
        state = project.net.state_dict()
        torch.save(state | {"spread": factor * state["spread"]}, "checkpoints/step_1.pt")
        assert tiny.rel_l2(shipped(project, target).run(owned.frames(7))["output"], in_torch(owned.frames(7))) < 1e-5


def test_a_module_that_asks_for_its_version_and_has_an_expanded_buffer_loads(tmp_path):
    modules = """
        self.register_buffer("places", torch.arange(16)[None].expand(2, 16))
        self.register_load_state_dict_pre_hook(lambda module, state, prefix, metadata, *_: metadata["version"] and None)
    """
    project = owned.project(tmp_path, "return self.first(frames + self.places[1])", modules=modules)
    assert shipped(project).run(owned.frames(7))["output"].shape == (1, 7, 32)


def test_a_weight_norm_of_a_vector(tmp_path):
    modules = "self.norm = nn.utils.parametrizations.weight_norm(nn.LayerNorm(32), dim=0)"
    host = shipped(owned.project(tmp_path, modules=modules))
    assert tiny.rel_l2(host.run(owned.frames(7))["output"], in_torch(owned.frames(7))) < 1e-5


@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_a_division_of_large_integers_is_exact(tmp_path, mode):
    body = f"""
        seconds = frames.sign().long() * 1_700_002_800 + (frames * 9).long()
        return self.first(frames), torch.div(seconds, 3600, rounding_mode="{mode}")
    """
    host = shipped(owned.project(tmp_path, body, task="outputs = ['output', 'hours']"))
    assert host.run(owned.frames(7))["hours"].tolist() == in_torch(owned.frames(7))[1].tolist()


def test_a_release_takes_no_length_that_its_gate_did_not_try(tmp_path):
    project = owned.project(tmp_path, "return self.first(frames * 2 if frames.shape[1] > 600 else frames)")
    without_buckets(project)
    host = shipped(project)
    assert tiny.rel_l2(host.run(owned.frames(512))["output"], in_torch(owned.frames(512))) < 1e-5
    with pytest.raises(KilnError, match="is 900, and this release takes 512 at most"):
        host.run(owned.frames(900))

    np.save("data/evaluation/long.npy", owned.frames(900))
    assert "set a `max_length` below it" in project.ship("onnx", "net", "fp32")["reasons"][0]
    (project / "data/evaluation/long.npy").unlink()
    project.set("graphs.net.max_length", 600)
    assert tiny.rel_l2(shipped(project).run(owned.frames(600))["output"], in_torch(owned.frames(600))) < 1e-5


def test_an_output_whose_variation_fp16_loses_fails_and_its_remedy_works(tmp_path):
    project = owned.project(tmp_path, "return self.first(frames[:, 0])[:, :1] * 0.1 + 293")
    assert project.ship("coreml", "net", "fp16")["reasons"][0].endswith("Use the fp32 recipe.")
    assert shipped(project, "coreml").run(owned.frames(7))["output"] == pytest.approx(
        in_torch(owned.frames(7)), abs=1e-4
    )


def test_a_detector_that_finds_nothing_in_one_sample_passes(tmp_path):
    project = owned.project(tmp_path, "return self.first(frames)[frames[..., 0] > 0][None]")
    without_buckets(project)
    np.save("data/evaluation/empty.npy", -np.abs(owned.frames(6)))
    assert shipped(project).run(-np.abs(owned.frames(4)))["output"].shape == (1, 0, 32)


def test_the_label_axis_of_a_map_is_not_guessed(tmp_path):
    body = "return self.first(frames[:, :1]).reshape(-1, 2, 4, 4)"
    project = owned.project(tmp_path, body, task="gives_labels = True")
    with pytest.raises(KilnError, match=r"first output is \[1, 2, 4, 4\].*Set `label_axis`"):
        project.ship("onnx", "net", "fp32")
    project.write("model.py", (project / "model.py").read_text() + "    label_axis = 1\n")
    assert project.ship("onnx", "net", "fp32")["metrics"]["label_agreement"] == 1


def test_a_module_with_fake_quantization_is_refused_for_that(tmp_path):
    modules = """
        self.first.qconfig = torch.ao.quantization.get_default_qat_qconfig()
        torch.ao.quantization.prepare_qat(self, inplace=True)
    """
    with pytest.raises(KilnError, match="does fake quantization"):
        owned.project(tmp_path, modules=modules).ship("onnx", "net", "fp32")
