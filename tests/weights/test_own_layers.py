"""LoRA as projects write it by hand: a layer class of their own, or one file with the head and the settings."""

import json
from pathlib import Path

import owned
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from edgekiln.config.load import load_config
from edgekiln.errors import KilnError

LAYER = """
class LoRALinear(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(0.5)
        self.a, self.b = nn.Parameter(torch.ones(base.in_features, 2)), nn.Parameter(torch.ones(2, base.out_features))

    def forward(self, x):
        return self.base(x) + 4 * self.dropout(x) @ self.a @ self.b
self.first = LoRALinear(self.first)
"""


def test_a_layer_class_is_merged_and_judged_against_the_unmerged_model(tmp_path):
    project = owned.project(tmp_path, modules=LAYER)
    (name,), graph = load_config().models, "net"
    project.set(f"models.{name}.merge_layers", ["LoRALinear"])
    assert project.ship("onnx", graph, "fp32")["verdict"] == "pass"
    merged, layer = load_file(f"results/weights/{name}/model.safetensors"), project.net.first
    assert "first.a" not in merged
    assert tiny.rel_l2(merged["first.weight"], (layer.base.weight + 4 * (layer.a @ layer.b).T).detach()) < 1e-6
    project.write("model.py", Path("model.py").read_text().replace("self.dropout(x)", "x.tanh()"))
    with pytest.raises(KilnError, match="first, a LoRALinear, is not a linear function"):
        project.build(f"results/weights/{name}/model.safetensors")


@pytest.mark.parametrize("metadata", [{"alpha": "6", "rank": "2"}, {"lora": json.dumps({"lora_alpha": 6, "r": 2})}])
def test_one_file_brings_its_head_and_its_alpha(project, metadata):
    base, layer, weights = (
        tiny.model("bert"),
        "encoder.layer.0.attention.self.query",
        "results/weights/tiny/model.safetensors",
    )
    tiny.save_source("bert", base)
    a, b, head = torch.randn(2, 32), torch.randn(32, 2), torch.randn(2, 32)
    tensors = {
        f"{layer}.lora_A": a,
        f"{layer}.lora_B": b,
        "head.weight": head,
        "head.bias": torch.ones(2),
        "loss.scale": torch.ones(1),
    }
    save_file(tensors, "one.safetensors", metadata)
    project.set(
        "models.tiny", {"source": "bert", "head": "token-classification", "adapter": {"path": "one.safetensors"}}
    )
    with pytest.raises(KilnError, match=r"loss\.scale.*adapter\.drop"):
        project.build(weights)
    project.set("models.tiny.adapter.drop", "loss")
    project.build(weights)
    merged = load_file(weights)
    assert torch.equal(merged["classifier.weight"], head)
    assert tiny.rel_l2(merged[f"{layer}.weight"], base.get_submodule(layer).weight.detach() + 3 * b @ a) < 1e-6
    project.set("models.tiny.adapter.alpha", 2)
    with pytest.raises(KilnError, match=r"gives alpha 6, and config\.yaml 2"):
        project.build(weights)
