"""Gives the rules their inputs and params for one model: `kiln.model.x` in a rule is the property x here."""

import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from edgekiln.config import paths
from edgekiln.config.gates import COMMON_GATES
from edgekiln.config.model import Model
from edgekiln.config.project import Config
from edgekiln.errors import KilnError, nearest
from edgekiln.pipeline.surroundings import Surroundings
from edgekiln.store.dvc.pointers import pull_request, unpulled
from edgekiln.store.job import ByName
from edgekiln.tasks.samples.named_files import named_files
from edgekiln.weights import source
from edgekiln.weights.checkpoints.select import Checkpoint, select, stored_config
from edgekiln.weights.files import USUAL_NAMES, weight_files

Files = dict[str, Path]


def backbone_id(settings: Model) -> str:
    """Models that start from the same weights share one backbone, which is named by this."""
    shared = {"task", "source", "revision", "checkpoints", "options"}
    origin = settings.model_dump_json(include=shared, exclude={"checkpoints": {"after"}})
    return hashlib.sha256(origin.encode()).hexdigest()[:8]


class ModelView:
    def __init__(self, name: str, config: Config, around: Surroundings) -> None:
        self.name, self.settings, self._config, self._around = name, config.models[name], config, around
        self.fields = {"model": name, "backbone": backbone_id(self.settings)}
        self.weights, self.provenance, self.backbone = (
            Path(pattern.format_map(self.fields)) for pattern in (paths.WEIGHTS, paths.PROVENANCE, paths.BACKBONE)
        )
        self.is_adapted, self.is_own = self.settings.is_adapted, not self.settings.is_built_in
        self.labels, self.share_samples = self.settings.configuration.get("labels"), self.settings.share_samples
        self.hosts = {name: ByName(host) for name, host in self.settings.hosts.items()}

    @cached_property
    def architecture(self) -> dict[str, Any]:
        """Gives the arguments of `load_task` that shape the module."""
        settings = self.settings
        self._around.need(settings.entry.extra)
        # Hashed, as the record is committed and a variable may hold a secret.
        env = {name: hashlib.sha256(repr(os.getenv(name)).encode()).hexdigest()[:12] for name in settings.env}
        given = {key: value for key, value in (("env", env), ("merge_layers", settings.merge_layers)) if value}
        return {"reference": ByName(settings.entry.task), "options": settings.options | settings.class_options} | given

    @property
    def task(self) -> dict[str, Any]:
        """Gives all arguments of `load_task`, for a job that runs the model on samples."""
        return self.architecture | self.settings.configuration

    @property
    def gate_kinds(self) -> dict[str, list[float]]:
        """Says how the gates of the task are judged.

        No import of a job leads to them, so this puts them into its key.
        """
        own = (gate for gate in self.settings.gates if gate not in COMMON_GATES)
        return {gate.name: [gate.is_floor, gate.is_overall, gate.is_absolute, gate.per_changed_token] for gate in own}

    @property
    def saved_architecture(self) -> dict[str, Any]:
        """The source's own weights do not depend on which head is put on them."""
        unmerged = {key: value for key, value in self.architecture.items() if key != "merge_layers"}
        return unmerged | ({} if self.settings.checkpoints else {"options": self.settings.options})

    @property
    def files(self) -> list[Path]:
        return [self._around.required(name, "files") for name in self.settings.files]

    @property
    def training_outputs(self) -> list[Path]:
        """Lists what the user's rules must make before the source, the checkpoints and the adapter are looked at."""
        settings, chosen, rules = self.settings, self.settings.checkpoints, self._around.users_rules
        given: list[object] = [settings.source, settings.adapter and settings.adapter.path]
        given += [chosen.glob, chosen.best, *chosen.files] if chosen else []
        found = [path for each in given if isinstance(each, str) for path in rules.outputs_behind(each)]
        if not (chosen and chosen.after):
            return found
        after = self._around.required(chosen.after, "checkpoints.after")
        if rules.outputs and not rules.output_for(after):
            hint = nearest(chosen.after, (output.pattern for output in rules.outputs))
            raise KilnError(f"{after}: `checkpoints.after` names it, but it is no output of a rule of yours. {hint}")
        return [after, *found]

    @cached_property
    def origin(self) -> dict[str, Any]:
        """Gives the source's place on the hub."""
        if self._folder or self.settings.source is None:
            return {"repository": None, "revision": None}
        return {
            "repository": self.settings.source,
            "revision": self._around.pin(self.settings.source, self.settings.revision),
        }

    @property
    def repository(self) -> str | None:
        return self.origin["repository"]

    @property
    def revision(self) -> str | None:
        return self.origin["revision"]

    @property
    def descriptions(self) -> dict[str, Files]:
        """Lists the config and tokenizer files, by where they were saved."""
        adapter = self.settings.adapter
        if self._checkpoints[1:] and (weights := source.module_weights(self._checkpoints[-1].path)):
            raise KilnError(f"{weights[0]}: a module behind the pooling is not averaged. Select one checkpoint.")
        return {
            "source": source.description_files(self._folder) if self._folder else {},
            "checkpoint": source.trained_files(self._checkpoints[-1].path) if self._checkpoints else {},
            "adapter": source.trained_files(Path(adapter.path).expanduser()) if adapter else {},
        }

    @property
    def extra_files(self) -> Files:
        """Gives the files that the keys of its task name, by the names that they get beside the source's config."""
        return {file.name: self._around.required(file.path, file.key) for file in self.settings.extra_files}

    @property
    def copiers(self) -> dict[str, ByName]:
        return {file.name: ByName(file.copier) for file in self.settings.extra_files}

    @property
    def checkpoint_config(self) -> dict[str, Any]:
        chosen = self.settings.checkpoints
        return stored_config(self._checkpoints, chosen.config_key) if chosen else {}

    @property
    def uses_source_weights(self) -> bool:
        return self.settings.checkpoints is None

    @property
    def layouts(self) -> list[Path]:
        """Checkpoints of a shared backbone may be of any of the heads that are put on it."""
        is_shared, own = self.settings.adapter and self.settings.checkpoints, self.fields["backbone"]
        sharers = [name for name, each in self._config.models.items() if each.is_adapted and backbone_id(each) == own]
        return [Path(paths.LAYOUT.format(model=name)) for name in (sharers if is_shared else [self.name])]

    @property
    def checkpoints(self) -> list[dict[str, Any]]:
        return [{"name": checkpoint.name, "step": checkpoint.step} for checkpoint in self._checkpoints]

    @property
    def checkpoint_files(self) -> list[Files]:
        return [{file.name: file for file in checkpoint.files} for checkpoint in self._checkpoints]

    @property
    def source_weights(self) -> Files:
        if self.settings.checkpoints or not self._folder:
            return {}
        for path, pointer in unpulled(self._folder).items():
            raise pull_request(path, pointer)
        return {file.name: file for file in weight_files(self._folder)}

    @property
    def reading(self) -> dict[str, Any]:
        chosen = self.settings.checkpoints
        return chosen.model_dump(include={"key", "drop", "trust_pickle"}) if chosen else {}

    @property
    def adapter(self) -> dict[str, Any] | None:
        adapter = self.settings.adapter
        return {"alpha": adapter.alpha} | ({"drop": adapter.drop} if adapter.drop else {}) if adapter else None

    @property
    def adapter_files(self) -> Files:
        adapter, required = self.settings.adapter, self._around.required
        if adapter is None:
            return {}
        path = required(adapter.path, "adapter")
        if path.is_dir():
            saves = (path / "adapter_model.safetensors", path / "adapter_model.bin")
            path = required(next(filter(Path.exists, saves), saves[0]), "adapter")
        config = path.with_name("adapter_config.json")
        # The config belongs to the file even if only the file was named.
        has_config = path.stem == "adapter_model" and (config.exists() or adapter.alpha is None)
        return {"tensors": path} | ({"config": required(config, "adapter")} if has_config else {})

    @property
    def hub_weights(self) -> dict[str, Any] | None:
        return None if self.settings.checkpoints or self._folder else self.origin

    @property
    def pretrained(self) -> Files:
        """Gives the files from which transformers loads the weights itself, if they are in its own format."""
        folder = self._folder
        if chosen := self.settings.checkpoints:
            is_whole = len(self._checkpoints) == 1 and not (chosen.key or chosen.drop)
            folder = self._checkpoints[0].path if is_whole else None
        files = weight_files(folder) if folder and (folder / source.CONFIG).is_file() else []
        return {file.name: file for file in files if files[0].name.startswith(USUAL_NAMES)}

    @property
    def calibration_samples(self) -> Path:
        return self._around.required(self.settings.calibration, "calibration")

    @property
    def evaluation_samples(self) -> Path:
        return self._around.required(self.settings.evaluation, "evaluation")

    @cached_property
    def calibration_media(self) -> Files:
        """Gives the files that the samples name."""
        return self._media(self.calibration_samples)

    @cached_property
    def evaluation_media(self) -> Files:
        return self._media(self.evaluation_samples)

    @property
    def size_mb(self) -> float:
        """Gives the size of the weights, as far as that is known by now."""
        return sum(path.stat().st_size for path in self.weight_files) / 1e6

    @property
    def weight_files(self) -> list[Path]:
        """Gives the files that hold one copy of its weights, as far as they exist by now."""
        files = [path for path in (self.weights, self.backbone) if path.exists()][:1]
        try:
            if not files and self.settings.checkpoints:
                files = self._checkpoints[-1].files
            elif not files and self._folder:
                files = weight_files(self._folder)
            elif not files:
                files = source.cached_weights(**self.origin)
            return [path for path in files if path.exists()]
        except (KilnError, OSError):  # A rule of the user's has yet to write them.
            return []

    @cached_property
    def _checkpoints(self) -> list[Checkpoint]:
        if not (chosen := self.settings.checkpoints):
            return []
        return select(
            chosen, trained_from=self._around.users_rules.started(Path(chosen.after)) if chosen.after else None
        )

    @cached_property
    def _folder(self) -> Path | None:
        """The source's folder, unless the source is on the hub."""
        name = self.settings.source or ""
        path = Path(name).expanduser()
        if name and self._around.users_rules.outputs_behind(name):
            return path
        if name and (path.exists() or name.startswith((".", "/", "~")) or Path(f"{path}.dvc").exists()):
            if not self._around.required(path, "source").is_dir():
                raise KilnError(f"{path}: `source` is a file. Give its folder, and the file under `checkpoints`.")
            return path
        return None

    def _media(self, samples: Path) -> Files:
        named = named_files(samples) if self.settings.entry.names_files else {}
        return {place: file for place, given in named.items() if (file := _pulled(given))}


def _pulled(path: Path) -> Path | None:
    """A file that is simply absent is left for the task to miss, as it may not need it."""
    if path.is_file():
        return Path(os.path.normpath(path))
    for absent, pointer in (item for folder in path.parents[:2] for item in unpulled(folder).items()):
        if absent in (path, *path.parents):
            raise pull_request(path, pointer)
    return None
