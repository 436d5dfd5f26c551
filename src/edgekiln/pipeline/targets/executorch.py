"""ExecuTorch: lower the buckets' graphs, or the dynamic one, with their weights."""

from functools import partial
from pathlib import Path

from edgekiln.config.targets import USUAL_LENGTH
from edgekiln.errors import KilnError
from edgekiln.pipeline.job import Job
from edgekiln.pipeline.model_jobs import Offers
from edgekiln.pipeline.targets.base import TargetJobs
from edgekiln.targets.executorch.ladders import LADDERS, PLAIN


class ExecuTorchJobs(TargetJobs):
    ladders, plain = LADDERS, PLAIN

    @property
    def limit(self) -> int:
        return super().limit or USUAL_LENGTH  # The runtime sets memory aside for the longest input.

    def artifact_offers(self, recipe: str) -> Offers:
        yield self.files(recipe), partial(self._lower, recipe)

    def _lower(self, recipe: str, outputs: dict[str, Path]) -> Job:
        backend = self.graph.executorch.backend
        if recipe != "fp32" and backend != "xnnpack":
            raise KilnError(
                f"config.yaml: graphs.{self.owner.name}: {recipe} needs the xnnpack backend, not {backend}. "
                "Use that, or the fp32 recipe."
            )
        graphs = {"dynamic": self.owner.dynamic} if self.is_dynamic else self.owner.traces
        inputs = graphs | self.values(recipe) | {"provenance": self.model.provenance}
        settings = {"functions": list(self.owner.traces), "limit": self.limit, "backend": backend, "recipe": recipe}
        return Job(step="executorch_lower", outputs=outputs, inputs=inputs, settings=settings)
