"""Gives the rule that checks the samples its inputs and params: `kiln.check.x` in that rule is the property x here."""

from collections.abc import Sequence
from typing import Any

from edgekiln.config.gates import COSTS
from edgekiln.config.project import Config
from edgekiln.pipeline.models import ModelView
from edgekiln.store.job import ByName
from edgekiln.targets.target import Target

_SAMPLES = ("evaluation_samples", "evaluation_media", "calibration_samples", "calibration_media")


class CheckView:
    def __init__(self, model: ModelView, measured: Sequence[Target], config: Config) -> None:
        """`measured` are the artifacts of one graph that this run measures. Asking only for an artifact gives none."""
        self._model, self._measured, self._config = model, measured, config

    @property
    def spans(self) -> list[dict[str, Any]]:
        spans = [artifact.span for artifact in self._measured]
        return [span for index, span in enumerate(spans) if span not in spans[:index]]

    @property
    def samples(self) -> dict[str, Any]:
        return {name: getattr(self._model, name) for name in _SAMPLES if self._measured}

    @property
    def gates(self) -> list[str]:
        """Gives the gates that this run's releases set, where no other model's graph could have the metric."""
        measured = {(each.name, each.graph_name, each.recipe) for each in self._measured}
        names = set[str]()
        for release in self._config.releases.values():
            is_asked_for = any((release.built_for, *shipped) in measured for shipped in release.graphs.items())
            if is_asked_for and all(self._config.graphs[name].model == self._model.name for name in release.graphs):
                names |= release.own_limits.keys() - COSTS
        return sorted(names)

    @property
    def runtime_tokenizers(self) -> dict[str, ByName]:
        return {each.name: ByName(each.tokenizer) for each in self._measured if each.tokenizer}
