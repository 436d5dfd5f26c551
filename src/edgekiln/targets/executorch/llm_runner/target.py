"""Registers the runtime `llm-runner`, and gives rules/llm_runner.smk its inputs."""

from pathlib import Path

from edgekiln.targets.executorch.target import ExecuTorchTarget


class LlmRunnerTarget(ExecuTorchTarget):
    name, runtime_of, rules = "llm-runner", "executorch", "llm_runner.smk"
    artifact = "results/llm-runner/{graph}_{recipe}/model.pte"
    runner = "edgekiln.targets.executorch.llm_runner.run:LlmRunner"
    tokenizer = "edgekiln.targets.executorch.llm_runner.tokenizer:LlmTokenizer"
    snippet = "edgekiln.targets.executorch.snippet:llm_snippet"

    @property
    def files(self) -> dict[str, Path]:
        beside = self.path(self.artifact).with_name
        return super().files | {"tokenizer": beside("tokenizer.json"), "template": beside("chat_template.jinja")}
