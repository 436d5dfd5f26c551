"""The jobs that belong to one model, from its source to its calibration."""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.config.model import Model
from edgekiln.errors import KilnError, nearest
from edgekiln.pipeline.job import Job
from edgekiln.registry import TASKS
from edgekiln.store.pointers import pull_request, unpulled
from edgekiln.tasks.samples import named_files
from edgekiln.weights import source
from edgekiln.weights.files import USUAL_NAMES, weight_files
from edgekiln.weights.select import Checkpoint, select, stored_config

# Each job with its output paths. Planning a job may read checkpoints, so it waits until the job is needed.
Offer = tuple[dict[str, Path], Callable[..., Job]]
Offers = Iterator[Offer]
_PROMPTLESS = ("layout", "merge", "trace", "export")


class ModelJobs:
    def __init__(self, name: str, model: Model) -> None:
        self.name, self.model = name, model
        self.source, self.layout, self.weights, self.provenance, self.calibration = (
            Path(pattern.format(model=name))
            for pattern in (paths.SOURCE, paths.LAYOUT, paths.WEIGHTS, paths.PROVENANCE, paths.CALIBRATION)
        )
        self.sensitivity = Path(paths.SENSITIVITY.format(model=name))
        # Models that start from the same weights share one backbone.
        origin = model.model_dump_json(include={"task", "source", "revision", "checkpoints", "options"})
        backbone = hashlib.sha256(origin.encode()).hexdigest()[:8]
        self.backbone = Path(paths.BACKBONE.format(backbone=backbone))
        self.extra = TASKS[model.task].extra if model.task in TASKS else None
        self.sharers = [self]  # The plan fills this in.
        self._named: dict[Path, dict[str, Path]] = {}

    def offers(self) -> Offers:
        merged = {"weights": self.weights, "provenance": self.provenance}
        yield {"source": self.source}, self._describe
        # The source's own weights do not depend on which head is put on them.
        yield {"layout": self.layout}, partial(self.task_job, "layout", headless=not self.model.checkpoints)
        if self.model.adapter:
            yield {"weights": self.backbone, "provenance": self._backbone_provenance}, self._base_weights
        yield merged, self._merge if self.model.adapter else self._base_weights
        yield {"calibration": self.calibration}, partial(self._on_samples, "calibrate")
        yield {"sensitivity": self.sensitivity}, partial(self._on_samples, "sensitivity")

    def task_job(
        self,
        step: str,
        outputs: dict[str, Path],
        *,
        headless: bool = False,
        graph: dict[str, Any] | None = None,
        **fields: Any,
    ) -> Job:
        """A job that loads the model's task. `graph` is what the task is told of the graph that the job is about."""
        reference = TASKS[self.model.task].task if self.model.task in TASKS else self.model.task
        options = self.model.options | ({} if headless else self._head)
        task = {"reference": reference, "options": options} | (graph or {})
        if step not in _PROMPTLESS:
            task |= self.model.model_dump(include={"generation", "choice", "ignore_fields"}, exclude_defaults=True)
        opened = {f"files/{index}": required(Path(name), "files") for index, name in enumerate(self.model.files)}
        return Job(
            step=step,
            outputs=outputs,
            inputs={"source": self.source} | opened | fields.pop("inputs", {}),
            settings={"task": task} | fields.pop("settings", {}),
            modules=[reference.rpartition(":")[0], *fields.pop("modules", [])],
            **fields,
        )

    def reference(self) -> tuple[dict[str, Path], dict[str, Any]]:
        """Inputs and settings that give the user's own model: the adapter attached, not merged."""
        adapter = self.model.adapter
        if adapter is None:
            return {"base": self.weights}, {"adapter": None}
        path = required(Path(adapter.path), "adapter")
        if path.is_dir():
            saves = (path / "adapter_model.safetensors", path / "adapter_model.bin")
            path = required(next(filter(Path.exists, saves), saves[0]), "adapter")
        files, config = [path], path.with_name("adapter_config.json")
        # The config belongs to the file even if only the file was named.
        if path.stem == "adapter_model" and (config.exists() or adapter.alpha is None):
            files.append(required(config, "adapter"))
        roles = dict(zip(("adapter", "adapter_config"), files, strict=False))
        return {"base": self.backbone} | roles, {"adapter": {"alpha": adapter.alpha}}

    def pretrained(self) -> tuple[dict[str, Path], dict[str, Any]]:
        """Inputs and settings with which transformers loads the weights itself, if they are in its own format."""
        settings, folder = self.model.checkpoints, self._folder
        if settings is None and folder is None:
            return {}, {"hub": self._origin}
        if settings:
            is_whole = len(self._checkpoints) == 1 and not (settings.key or settings.drop)
            folder = self._checkpoints[0].path if is_whole else None
        files = weight_files(folder) if folder and (folder / source.CONFIG).is_file() else []
        is_usual = files and files[0].name.startswith(USUAL_NAMES)
        return {f"pretrained/{file.name}": file for file in files if is_usual}, {}

    def samples(self, setting: str) -> Path:
        return required(Path(getattr(self.model, setting)), setting)

    def sample_inputs(self, role: str, setting: str) -> dict[str, Path]:
        """The samples file, and the files that it names."""
        path = self.samples(setting)
        if path not in self._named:
            entry = TASKS.get(self.model.task)
            named = named_files(path) if entry is None or entry.names_files else {}
            self._named[path] = {place: file for place, given in named.items() if (file := _pulled(given))}
        return {role: path} | {f"{role}/{place}": file for place, file in self._named[path].items()}

    def size_mb(self) -> float:
        """Of the weights, as far as that is known by now."""
        files = [path for path in (self.weights, self.backbone) if path.exists()][:1]
        if not files and self.model.checkpoints:
            files = self._checkpoints[-1].files
        elif not files and self._folder:
            files = weight_files(self._folder)
        elif not files:
            files = source.cached_weights(str(self.model.source), self._origin["revision"])
        return sum(path.stat().st_size for path in files) / 1e6

    @property
    def _backbone_provenance(self) -> Path:
        return self.backbone.with_name(self.provenance.name)

    @property
    def _head(self) -> dict[str, Any]:
        """Label names are left out: they do not shape a graph, so taggers of equal size share theirs."""
        model = self.model
        if model.head == "pooled":
            given = model.model_dump(include={"head", "pooling", "normalize"}, exclude_unset=True)
            return given | ({"retrained": True} if "pooling" in given and (model.checkpoints or model.adapter) else {})
        return ({"head": model.head} if model.head else {}) | (
            {"num_labels": len(model.labels)} if model.labels else {}
        )

    @cached_property
    def _checkpoints(self) -> list[Checkpoint]:
        return select(self.model.checkpoints) if self.model.checkpoints else []

    @cached_property
    def _folder(self) -> Path | None:
        """The source, unless it is on the hub."""
        name = self.model.source or ""
        path = Path(name).expanduser()
        if name and (path.exists() or name.startswith((".", "/", "~")) or Path(f"{path}.dvc").exists()):
            if not required(path, "source").is_dir():
                raise KilnError(f"{path}: `source` is a file. Give its folder, and the file under `checkpoints`.")
            return path
        return None

    @cached_property
    def _origin(self) -> dict[str, Any]:
        if self._folder or self.model.source is None:
            return {"repository": None, "revision": None}
        return {
            "repository": self.model.source,
            "revision": source.pin(self.model.source, self.model.revision),
        }

    def _describe(self, outputs: dict[str, Path]) -> Job:
        settings = self.model.checkpoints
        carried = stored_config(self._checkpoints, settings.config_key) if settings else {}
        layers = {
            "source": source.description_files(self._folder) if self._folder else {},
            "checkpoint": source.trained_files(self._checkpoints[-1].path) if settings else {},
            "adapter": source.trained_files(Path(self.model.adapter.path).expanduser()) if self.model.adapter else {},
        }
        given = {"tokens": self.model.tokens, "readout": self.model.choice.readout}
        own = {setting: required(Path(path), setting) for setting, path in given.items() if path}
        return Job(
            step="describe",
            outputs=outputs,
            inputs={f"{kind}/{name}": path for kind, files in layers.items() for name, path in files.items()} | own,
            settings=self._origin | {"checkpoint_config": carried},
            unkeyed={"prefetch_weights": settings is None},
        )

    def _base_weights(self, outputs: dict[str, Path]) -> Job:
        # Checkpoints of a shared backbone may be of any of the heads that are put on it.
        sharers = self.sharers if self.model.adapter and self.model.checkpoints else [self]
        inputs = {f"layout/{index}": sharer.layout for index, sharer in enumerate(sharers)}
        chosen = []
        for index, checkpoint in enumerate(self._checkpoints):
            roles = {f"checkpoint{index}/{file.name}": file for file in checkpoint.files}
            inputs |= roles
            chosen.append({"name": checkpoint.name, "step": checkpoint.step, "roles": list(roles)})
        if not chosen and self._folder:
            for path, pointer in unpulled(self._folder).items():
                raise pull_request(path, pointer)
            inputs |= {f"source/{file.name}": file for file in weight_files(self._folder)}
        checkpoints = self.model.checkpoints
        reading = checkpoints.model_dump(include={"key", "drop", "trust_pickle"}) if checkpoints else {}
        settings = {"origin": self._origin, "checkpoints": chosen, "reading": reading}
        return Job(step="average", outputs=outputs, inputs=inputs, settings=settings)

    def _merge(self, outputs: dict[str, Path]) -> Job:
        inputs, settings = self.reference()
        inputs["provenance"] = self._backbone_provenance
        return self.task_job("merge", outputs, inputs=inputs, settings=settings)

    def _on_samples(self, step: str, outputs: dict[str, Path]) -> Job:
        inputs = {"weights": self.weights} | self.sample_inputs("samples", "calibration")
        return self.task_job(step, outputs, inputs=inputs)


def _pulled(path: Path) -> Path | None:
    """A file that is simply absent is left for the task to miss, as it may not need it."""
    if path.is_file():
        return Path(os.path.normpath(path))
    for absent, pointer in (item for folder in path.parents[:2] for item in unpulled(folder).items()):
        if absent in (path, *path.parents):
            raise pull_request(path, pointer)
    return None


def required(path: Path, setting: str) -> Path:
    path = path.expanduser()
    if path.exists():
        return path
    for absent, pointer in unpulled(path.parent).items():
        if path in (absent, *absent.parents):
            raise pull_request(path, pointer)
    hint = nearest(str(path), map(str, path.parent.glob("*"))) if any(path.parent.glob("*")) else "Create it."
    raise KilnError(f"{path}: does not exist, and `{setting}` in config.yaml needs it. {hint}")
