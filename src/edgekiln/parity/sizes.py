"""Adds up what an app must carry for a release."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from edgekiln.host.files import TOKENIZER, TOKENS
from edgekiln.store.hashes import files_in, size_of

Parts = dict[str, float]  # Megabytes, by what they are for.


@dataclass(frozen=True)
class GraphFiles:
    artifact: list[Path]  # With the files that lie beside it.
    host: Path
    golden: Path

    @classmethod
    def of_job(cls, inputs: Mapping[str, Path], graph: str) -> "GraphFiles":
        artifact = [path for role, path in inputs.items() if role.startswith(f"artifact/{graph}/")]
        return cls(artifact, inputs[f"host/{graph}"], inputs[f"golden/{graph}"])


def carried(graphs: Iterable[GraphFiles], *, is_whole: bool = True) -> Parts:
    """Unless the folder `is_whole`, the app gets only the model and its tokens, as with `copy_as`."""
    sizes = Counter[str]()
    for files in graphs:
        for path in files.artifact:
            sizes["tokenizer" if path.name.startswith("tokenizer") else "model"] += size_of(path)
        hosts = files_in(files.host)
        tokens = {name: hosts[name] for name in [TOKENS if TOKENS in hosts else TOKENIZER] if name in hosts}
        for name, path in (hosts if is_whole else tokens).items():
            part = "tables" if path.suffix == ".npy" else "tokenizer" if "token" in name else "settings"
            sizes[part] += size_of(path)
        sizes["golden data"] += size_of(files.golden) if is_whole else 0
    return {part: size / 1e6 for part, size in sizes.most_common() if size}


def total_mb(parts: Parts) -> float:
    return round(sum(parts.values()), 6)


def shown_parts(parts: Parts) -> str:
    return ", ".join(f"{part} {size:.3g}" for part, size in parts.items() if size >= total_mb(parts) / 1000)
