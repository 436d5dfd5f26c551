"""Registers the runtime `genai`, and gives rules/genai.smk its inputs."""

from pathlib import Path

from edgekiln.targets.onnx.target import OnnxTarget

_BESIDE = {
    "config": "genai_config.json",
    "tokenizer": "tokenizer.json",
    "tokenizer_config": "tokenizer_config.json",
    "template": "chat_template.jinja",
}


class GenaiTarget(OnnxTarget):
    name, runtime_of, rules, extra = "genai", "onnx", "genai.smk", "llm"
    caps_attention, client = True, None
    artifact = "results/genai/{graph}_{recipe}/model.onnx"
    runner = "edgekiln.targets.onnx.genai.run:GenaiRunner"
    tokenizer = "edgekiln.targets.onnx.genai.tokenizer:GenaiTokenizer"
    snippet = "edgekiln.targets.onnx.genai.snippet:snippet"

    @property
    def files(self) -> dict[str, Path]:
        return super().files | {role: self.path(self.artifact).with_name(name) for role, name in _BESIDE.items()}
