"""Defines the record of one version of a release, and the content id by which it is known."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekiln.documents import Document
from edgekiln.host.release.manifest import PARITY, Manifest
from edgekiln.host.release.provenance import Provenance
from edgekiln.host.runner import Signature
from edgekiln.parity.measurement import Metrics
from edgekiln.parity.outcomes import Outcomes
from edgekiln.parity.sizes import GraphFiles, Parts, carried
from edgekiln.parity.verdict import Parity
from edgekiln.release.history.interface import Interface
from edgekiln.store.hashes import digest
from edgekiln.store.keys.records import Content

_SPREAD_LEVELS = 4  # Deeper entries, such as one sample's, stand on one line.


@dataclass(frozen=True)
class Built:
    """One graph of a version, among the results or in a release's folder."""

    files: GraphFiles
    functions: Mapping[str, Signature]
    truncate: bool

    @classmethod
    def in_folder(cls, folder: Path) -> dict[str, "Built"]:
        found = {}
        for name, graph in Manifest.of(folder).graphs.items():
            artifact = [folder / each for each in (graph.artifact, *graph.companions)]
            files = GraphFiles(artifact, folder / graph.host, folder / graph.golden)
            found[name] = cls(files, graph.functions, graph.truncate)
        return found


def content_id(graphs: Mapping[str, Built]) -> str:
    """Hashes what decides the app's answers. A new report, or golden data from another CPU, makes no new version."""
    parts = {}
    for name, graph in graphs.items():
        digests = {path.name: digest(path) for path in graph.files.artifact} | {"host": digest(graph.files.host)}
        hashes = {key: found.md5 for key, found in digests.items() if found and found.size}
        parts[name] = hashes, graph.truncate, {key: each.tried for key, each in graph.functions.items()}
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


class Version(Document):
    id: str
    target: str  # Or its runtime.
    checkpoints: list[str]
    sources: list[str]  # Where the weights are from, apart from the checkpoints.
    metrics: Metrics
    size: Parts
    artifacts: dict[str, str]  # From each one's name to its SHA-256.
    folder: Content | None = None  # The bundle, by the hash under which the cache and a DVC remote keep it.
    interfaces: dict[str, Interface]  # By graph, as are the outcomes.
    outcomes: dict[str, Outcomes] = {}

    @classmethod
    def of(
        cls, target: str, graphs: Mapping[str, Built], weights: list[Provenance], parity: Parity, *, is_whole: bool
    ) -> "Version":
        checkpoints, sources = origins(weights)
        return cls(
            id=content_id(graphs),
            target=target,
            checkpoints=checkpoints,
            sources=sources,
            metrics=parity.metrics,
            size=carried((graph.files for graph in graphs.values()), is_whole=is_whole),
            artifacts={Path(path).name: checksum for path, checksum in parity.artifacts.items()},
            interfaces={name: Interface.of(graph.functions, graph.files.host) for name, graph in graphs.items()},
        )

    @classmethod
    def of_folder(cls, folder: Path, *, is_whole: bool = True) -> "Version":
        """A release holds nothing of the samples, so this version has no outcomes."""
        manifest, parity = Manifest.of(folder), Parity.load(folder / PARITY)
        weights = [graph.weights for graph in manifest.graphs.values()]
        return cls.of(manifest.runtime or manifest.target, Built.in_folder(folder), weights, parity, is_whole=is_whole)

    @property
    def origin(self) -> str:
        return named_weights(self.checkpoints, self.sources)

    def text(self) -> str:
        return f"{_laid_out(self.model_dump(mode='json'), 0)}\n"


def origins(weights: list[Provenance]) -> tuple[list[str], list[str]]:
    """Gives the names of the checkpoints, and of the other places that the weights are from."""
    sources = [f"{each.repository}@{(each.revision or '')[:7]}" for each in weights if each.repository]
    sources += [
        f"adapter {min(each.adapter.files.values())[:7]}" for each in weights if each.adapter and each.adapter.files
    ]
    checkpoints = [checkpoint.name for each in weights for checkpoint in each.checkpoints]
    return list(dict.fromkeys(checkpoints)), list(dict.fromkeys(sources))


def named_weights(checkpoints: list[str], sources: list[str]) -> str:
    if len(checkpoints) > 2:
        return f"{checkpoints[-1]} and {len(checkpoints) - 1} more"
    return ", ".join(checkpoints or sources) or "the source's"


def _laid_out(value: Any, level: int) -> str:
    """Gives JSON in which a diff shows each sample that has changed as one line."""
    has_entries = isinstance(value, dict) or (isinstance(value, list) and all(isinstance(x, dict) for x in value))
    if not (value and has_entries) or level == _SPREAD_LEVELS:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        ends, lines = "{}", [f"{_laid_out(key, level)}: {_laid_out(each, level + 1)}" for key, each in value.items()]
    else:
        ends, lines = "[]", [_laid_out(each, level + 1) for each in value]
    indent = "\n" + "  " * level
    return ends[0] + ",".join(f"{indent}  {line}" for line in lines) + indent + ends[1]
