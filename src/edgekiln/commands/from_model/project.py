"""Writes the project for a model, and says what was chosen and why."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from edgekiln.commands.from_model import samples
from edgekiln.commands.from_model.plan import plan_for
from edgekiln.commands.from_model.training_run import SOURCE, TrainingRun, keys_for
from edgekiln.commands.from_model.trial import tried
from edgekiln.commands.init import write_project
from edgekiln.config.model import Model
from edgekiln.documents import read_json
from edgekiln.errors import KilnError
from edgekiln.extras import EXTRAS, missing
from edgekiln.registry import target_named, targets
from edgekiln.store.atomic import write_atomically
from edgekiln.store.hashes import files_in
from edgekiln.store.keys.packages import installed_version
from edgekiln.tasks.recognition import NoTask, Plan, SavedModel
from edgekiln.weights import source

_RECIPES = "A float recipe builds quickly. `int8` is smaller, and its search takes minutes."
_IN_INT4 = (
    "Rounding to int4 takes minutes, once for all of them. With a `runtime`, that library loads the release folder."
)
_FOLLOWS = "Each build takes the newest checkpoint of the run. `checkpoints.best` or `average_last` choose otherwise."
_ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class Wishes:
    samples: Path | None
    targets: Sequence[str] | None
    tries_smaller: bool  # Whether a target's `tried_recipe` is tried.


def init_from_model(folder: Path, model: str, wishes: Wishes) -> Iterator[str]:
    if (folder / "config.yaml").exists():
        raise KilnError(f"{folder / 'config.yaml'}: exists, and init overwrites nothing. Name a new folder.")
    for name in wishes.targets or ():
        target_named(name)
    run = TrainingRun.at(Path(model).expanduser())
    if run is None or (run.newest / _ADAPTER).exists():
        yield from _write(folder, str(run.newest) if run else model, None, wishes)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in run.description().items():
            write_atomically(Path(scratch, name), content)
        run.check(SavedModel(Path(scratch)))
        yield from _write(folder, model, Path(scratch), wishes)


def _write(folder: Path, model: str, described: Path | None, wishes: Wishes) -> Iterator[str]:
    """`described` has the config and the tokenizer, if `model` is the folder of a training run."""
    files, origin = _fetch(model, folder)
    copied = {f"{SOURCE}/{name}": path.read_bytes() for name, path in files_in(described).items()} if described else {}
    if described:
        files, origin = described, keys_for(origin["source"])
    adapter = files if (files / _ADAPTER).exists() else None
    if adapter:
        if "revision" in origin or not (base := read_json(adapter / _ADAPTER).get("base_model_name_or_path")):
            raise KilnError(
                f"{model}: is an adapter. Run init on its base model, and set `adapter` to a folder with it."
            )
        own, model = {"adapter": origin["source"]}, base
        files, origin = _fetch(base, folder)
        origin |= own
    try:
        plan = plan_for(SavedModel(files, adapter))
    except NoTask as reason:
        raise KilnError(
            f"{model}: fits no built-in task: {reason}. Use `edgekiln init {folder} --own-model` instead."
        ) from reason
    if given := wishes.samples:
        data = samples.split(
            plan.samples, given, labelled=plan.takes_labels, folders_are_labels=plan.folders_are_labels
        )
    else:
        data = samples.starter(plan.samples)
    if data.has_pairs:
        plan.model |= plan.if_paired
    entry = Model.model_validate(plan.model | origin).entry
    chosen = _targets(wishes.targets, entry.targets)
    for package in (p for extra in (entry.extra, "vision" * source.is_timm(files), *chosen) for p in _absent(extra)):
        raise KilnError(missing(package))
    if "revision" in origin:
        source.snapshot(model, origin["revision"], weights=True)
    name = re.sub(r"[^a-z0-9]+", "-", Path(model).absolute().name.lower()).strip("-") or "model"
    sections = _sections(name, plan, origin | data.keys, chosen)
    reasons = {
        "models": [plan.why, *[_FOLLOWS] * bool(described), data.note],
        "graphs": [plan.why_graphs],
        "releases": [_IN_INT4 if plan.recipe else _RECIPES],
    }
    config = {"config.yaml": _text(sections, reasons).encode()}
    ending = list(write_project(folder, copied | data.files | config, "Build it:"))
    yield from _explained("models", sections, reasons)
    yield from _explained("graphs", sections, reasons)
    for target in map(target_named, chosen):
        if wishes.tries_smaller and target.tried_recipe and target.usual_release and not plan.recipe:
            yield f"Trying {target.usual_release} in {target.tried_recipe}, which takes minutes; see --no-int8."
            _try(folder, sections, reasons, target.usual_release, target.tried_recipe)
    yield from _explained("releases", sections, reasons)
    yield from ending


def _explained(
    title: str, sections: Mapping[str, Mapping[str, Any]], reasons: Mapping[str, Sequence[str]]
) -> list[str]:
    entries = [f"{title}.{key}: {_inline(value)}" for key, value in sections[title].items()]
    return entries + [f"    {reason}" for reason in reasons[title]]


def _try(
    folder: Path, sections: dict[str, dict[str, Any]], reasons: dict[str, list[str]], release: str, recipe: str
) -> None:
    """Leaves the outcome in `sections` and `reasons`, and in config.yaml. After Ctrl-C, that has the float recipe."""
    settings, is_kept = sections["releases"][release], False
    floats, settings["graphs"] = settings["graphs"], dict.fromkeys(settings["graphs"], recipe)
    try:
        write_atomically(folder / "config.yaml", _text(sections, reasons).encode())
        is_kept, why = tried(folder, release)
        reasons["releases"].append(f"{release} is {'' if is_kept else 'not '}in {recipe}: {why}.")
    finally:
        settings["graphs"] = settings["graphs"] if is_kept else floats
        write_atomically(folder / "config.yaml", _text(sections, reasons).encode())


def _fetch(model: str, project: Path) -> tuple[Path, dict[str, str]]:
    """Gives the folder with the model's config files, and the keys that name the model."""
    path = Path(model).expanduser()
    if path.is_dir():
        place = os.path.relpath(path.resolve(), project.resolve())
        return path, {"source": str(path) if path.is_absolute() and place.startswith("..") else place}
    if path.exists() or model.startswith((".", "/", "~")):
        raise KilnError(f"{model}: is no folder. Give the folder that save_pretrained wrote, or use --own-model.")
    try:
        revision = source.pin(model, None)
        return source.snapshot(model, revision, weights=False), {"source": model, "revision": revision}
    except KilnError as error:
        raise KilnError(
            str(error).removeprefix("config.yaml: source ").replace("`source`, `revision`", "--model")
        ) from error


def _absent(extra: str | None) -> list[str]:
    return [package for package in EXTRAS.get(extra or "", ()) if installed_version(package) == "absent"]


def _targets(wanted: Sequence[str] | None, possible: Sequence[str] | None) -> list[str]:
    if impossible := [name for name in wanted or () if name not in (possible or targets())]:
        raise KilnError(
            f"--target {impossible[0]}: this model's engine loads only {', '.join(possible or ())}. Use that."
        )
    usual = list(possible or (name for name, target in targets().items() if target.usual_release))
    return list(dict.fromkeys(wanted or [name for name in usual if not _absent(name)] or usual))


def _sections(name: str, plan: Plan, keys: Mapping[str, str], chosen: Sequence[str]) -> dict[str, dict[str, Any]]:
    graphs, releases = dict[str, Any](), dict[str, Any]()
    for target in map(target_named, chosen):
        own = (target.needs_buckets and plan.static) or plan.graphs
        graphs |= {graph: {"model": name} | settings for graph, settings in own.items()}
        shipped = dict.fromkeys(own, plan.recipe if plan.recipe in target.recipes else target.recipes[0])
        usable = [each for each in target.runtimes if _can_run(target_named(each), plan)]
        runtime = {"runtime": usable[0]} if usable else {}
        releases[target.usual_release or target.name] = {"target": target.name, **runtime, "graphs": shipped}
    return {"models": {name: plan.model | dict(keys)}, "graphs": graphs, "releases": releases}


def _can_run(runtime: Any, plan: Plan) -> bool:
    has_kernel = plan.attention == "plain" or (plan.attention == "capped" and runtime.caps_attention)
    return has_kernel and not _absent(runtime.extra)


def _inline(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=sys.maxsize)
    return text.strip()[1:-1]


def _text(sections: Mapping[str, Mapping[str, Any]], reasons: Mapping[str, Sequence[str]]) -> str:
    lines = ["# yaml-language-server: $schema=config.schema.json"]
    for title, entries in sections.items():
        lines += ["", *(f"# {' '.join(reason.split())}" for reason in reasons[title]), f"{title}:"]
        for name, settings in entries.items():
            if title == "models":
                lines += [f"  {_inline(name)}:", *(f"    {key}: {_inline(value)}" for key, value in settings.items())]
            else:
                lines.append(f"  {name}: {_inline(settings)}")
    return "\n".join(lines) + "\n"
