"""Registers ExecuTorch, and gives rules/executorch.smk its inputs: one lowering without weights, then a link."""

from edgekiln.errors import KilnError
from edgekiln.limits import USUAL_LENGTH
from edgekiln.targets.executorch.settings import ExecuTorch
from edgekiln.targets.target import Target


class ExecuTorchTarget(Target):
    name, recipes, rules, Settings = "executorch", ("fp32", "int8", "int4"), "executorch.smk", ExecuTorch
    artifact = "results/executorch/{graph}_{recipe}.pte"
    runner = "edgekiln.targets.executorch.run:ProgramRunner"
    usual_release = "edge"
    snippet = "edgekiln.targets.executorch.snippet:snippet"
    server = "results/runner/edgekiln-runner"
    runtimes = {"llm-runner": "edgekiln.targets.executorch.llm_runner.target:LlmRunnerTarget"}
    # XNNPACK has no kernel for 8-bit blocks.
    prices = {
        "int8": {
            "linear": {"integer": (0.25, 0.55), "smoothed": (0.25, 0.6), "rotated": (0.25, 0.7), "float": (1, 1)},
            "conv": {"static": (0.25, 0.5), "float": (1, 1)},
            "lookup": {"channelwise": (0.25, 0), "blockwise": (0.282, 0), "int12": (0.375, 0), "float": (1, 0)},
        }
    }
    plain = {"int8": {"linear": "integer"}}

    @property
    def limit(self) -> int:
        return super().limit or USUAL_LENGTH  # The runtime sets memory aside for the longest input.

    @property
    def is_linked(self) -> bool:
        """Says whether weights are linked into one lowered program. If not, each checkpoint is lowered."""
        return self.settings.route == "link" and self.backend in ("xnnpack", "portable")

    @property
    def backend(self) -> str:
        if self.recipe != "fp32" and self.settings.backend != "xnnpack":
            raise KilnError(
                f"config.yaml: graphs.{self.graph_name}: {self.recipe} needs the xnnpack backend, not "
                f"{self.settings.backend}. Use that, or the fp32 recipe."
            )
        return self.settings.backend

    @property
    def other_route(self) -> str | None:
        if self.settings.route == "link":
            return "`executorch.route: plain`"
        return "`executorch.backend: portable`" if self.settings.backend != "portable" else None


TARGET = ExecuTorchTarget
