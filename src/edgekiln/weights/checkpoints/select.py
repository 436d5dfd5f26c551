"""Chooses checkpoints from a run folder. It runs while the DAG is built, so it imports no torch."""

import glob
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from edgekiln.config.checkpoints import Best, Checkpoints
from edgekiln.errors import KilnError, nearest, some
from edgekiln.store.dvc.pointers import pull_request, unpulled
from edgekiln.weights.checkpoints.order import in_order, step_of
from edgekiln.weights.checkpoints.peek import COMPANIONS, lookup, peek
from edgekiln.weights.files import weight_files
from edgekiln.weights.source import trained_files

_UNFINISHED = re.compile(r"(^|/)(\.|tmp[-_])|\.(tmp|temp|part|partial|incomplete|lock|dvc)$")
_CONFIG_KEYS = ("model_config", "config", "hyper_parameters.model_config", "hyper_parameters.config")
_NOT_ARCHITECTURE = ("transformers_version", "_name_or_path")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    name: str  # Without the folders above the run, which differ between machines.

    @property
    def step(self) -> int | None:
        return step_of(self.name)

    @cached_property
    def stored(self) -> dict[str, Any]:
        return peek(self.path)

    @property
    def files(self) -> list[Path]:
        """The weights first, then whatever else is read from a folder."""
        companions = [self.path / name for name in COMPANIONS if (self.path / name).is_file()]
        return [*weight_files(self.path), *companions, *trained_files(self.path).values()]


def select(settings: Checkpoints, *, pulled: bool = True, trained_from: float | None = None) -> list[Checkpoint]:
    """Gives the checkpoints to average, oldest first. With `pulled`, they must be on disk.

    `trained_from` is the time at which the last training began.
    """
    if settings.glob:
        pattern = Path(settings.glob).expanduser()
        if not pattern.name or any("**" in part and part != "**" for part in pattern.parts):
            raise KilnError(f"config.yaml: `checkpoints.glob` is '{settings.glob}'. Write it like runs/**/step_*.pt.")
        root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parent.parts))
        missing = unpulled(root, str(pattern.relative_to(root)))
    else:
        root = Path(settings.files[0] if settings.files else str(settings.best)).parent
        missing = unpulled(root)
    if isinstance(settings.best, str):
        places = (Path(settings.best), root / settings.best)
        path = next((place for place in places if place.exists() or place in missing), places[0])
        found = [Checkpoint(path, path.name)]
    elif settings.glob:
        found = _matching(pattern, root, missing)
    else:
        found = _listed([Path(file).expanduser() for file in settings.files])
    if isinstance(settings.best, Best):
        return _best(_present(found, missing), settings.best)
    count = settings.average_last or (1 if settings.glob else len(found))
    last = _enough(found, count, "average_last")[-count:]
    if trained_from and settings.glob:
        _refuse_leftovers(found, last, trained_from)
    return _present(last, missing) if pulled else last


def stored_config(checkpoints: list[Checkpoint], key: str | Literal[False] | None) -> dict[str, Any]:
    """Gives the model config that the checkpoints carry; empty if they carry none."""
    if key is False:
        return {}
    configs = [_config(checkpoint, key) for checkpoint in checkpoints]
    for checkpoint, config in zip(checkpoints, configs, strict=True):
        if differing := sorted(k for k in config | configs[0] if config.get(k) != configs[0].get(k)):
            raise KilnError(
                f"{checkpoint.path}: its model config differs from that of {checkpoints[0].path} in "
                f"{some(differing)}. Average checkpoints of one model only or, if that entry is not about the model, "
                "set `checkpoints.config_key` to the one that is, or to false."
            )
    return configs[0]


def _config(checkpoint: Checkpoint, key: str | None) -> dict[str, Any]:
    for candidate in (key,) if key else _CONFIG_KEYS:
        config = lookup(checkpoint.stored, candidate)
        if isinstance(config, str):  # Safetensors metadata is all text.
            with suppress(ValueError):
                config = json.loads(config)
        if isinstance(config, dict):
            return {name: value for name, value in config.items() if name not in _NOT_ARCHITECTURE}
    if key:
        raise KilnError(f"{checkpoint.path}: has no config under '{key}'. {nearest(key, checkpoint.stored)}")
    return {}


def _matching(pattern: Path, root: Path, missing: dict[Path, Path]) -> list[Checkpoint]:
    below = str(pattern.relative_to(root))
    paths = set(root.glob(below))
    for absent in missing:
        inside = [path for path in (absent, *absent.parents) if root in path.parents]
        depth = len(pattern.parts)
        paths |= {path for path in inside if path.match(below) and ("**" in below or len(path.parts) == depth)}
    named = {path.relative_to(root).as_posix(): path for path in sorted(paths)}
    found = [Checkpoint(named[name], name) for name in in_order([n for n in named if not _UNFINISHED.search(n)])]
    if not found:
        raise KilnError(
            f"{pattern}: matches no checkpoint. Check `checkpoints.glob`, relative to the project. "
            "If a rule of yours writes them, name its output under `checkpoints.after`."
        )
    return found


def _listed(paths: list[Path]) -> list[Checkpoint]:
    if len(set(paths)) < len(paths):
        raise KilnError("config.yaml: `checkpoints.files` names a file twice. List each once.")
    distinct = len({path.name for path in paths}) == len(paths)
    return [Checkpoint(path, path.name if distinct else "/".join(path.parts[-2:])) for path in paths]


def _enough(found: list[Checkpoint], count: int, setting: str) -> list[Checkpoint]:
    if count > len(found):
        raise KilnError(
            f"{found[0].path.parent}: `{setting}` asks for {count} checkpoints, but there are {len(found)} "
            f"({some(c.name for c in found)}). Lower it, or train on."
        )
    return found


def _refuse_leftovers(found: list[Checkpoint], chosen: list[Checkpoint], trained_from: float) -> None:
    """A shorter training in the same folder leaves the later steps of the one before. A resumed one leaves none."""
    fresh = None
    for checkpoint in (each for each in found if each.path.exists()):
        if max(path.stat().st_mtime for path in (checkpoint.path, *checkpoint.path.glob("*"))) >= trained_from:
            fresh = checkpoint
        elif fresh and checkpoint in chosen:
            raise KilnError(
                f"{checkpoint.path}: is left from an earlier training, since {fresh.name} was written after it. "
                "Move it away, or make the folder a directory() output, which Snakemake empties first."
            )


def _present(chosen: list[Checkpoint], missing: dict[Path, Path]) -> list[Checkpoint]:
    for checkpoint in chosen:
        for absent, pointer in missing.items():
            if absent == checkpoint.path or (not checkpoint.path.exists() and checkpoint.path in absent.parents):
                raise pull_request(checkpoint.path, pointer)
        if not checkpoint.path.exists():
            hint = nearest(str(checkpoint.path), map(str, checkpoint.path.parent.glob("*")))
            raise KilnError(f"{checkpoint.path}: no such checkpoint. {hint}")
    return chosen


def _best(found: list[Checkpoint], best: Best) -> list[Checkpoint]:
    sign = 1 if best.mode == "min" else -1
    scores = [sign * _metric(checkpoint, best.metric) for checkpoint in _enough(found, best.count, "best.count")]
    ranked = sorted(range(len(found)), key=lambda index: (scores[index], -index))  # The newer wins a tie.
    return [found[index] for index in sorted(ranked[: best.count])]


def _metric(checkpoint: Checkpoint, name: str) -> float:
    # Lightning keeps the monitored value in its checkpoint callback's state.
    callbacks = checkpoint.stored.get("callbacks")
    callbacks = callbacks.values() if isinstance(callbacks, dict) else ()
    monitored = {c["monitor"]: c.get("current_score") for c in callbacks if isinstance(c, dict) and "monitor" in c}
    stored = monitored | checkpoint.stored
    try:
        value = float(lookup(stored, name))
    except (TypeError, ValueError):
        raise KilnError(f"{checkpoint.path}: stores no number '{name}'. {nearest(name, map(str, stored))}") from None
    if not math.isfinite(value):
        raise KilnError(f"{checkpoint.path}: its {name} is {value}. Remove it, or narrow `checkpoints.glob`.")
    return value
