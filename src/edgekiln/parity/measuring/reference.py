"""Loads the model that an artifact is compared with, as the user's own libraries load it.

The artifact's weights have been through edgekiln's reader and merge. The reference avoids both wherever transformers
and peft can read the files themselves, so that a mistake in either fails the gate.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgekiln.errors import KilnError, first_line
from edgekiln.tasks.load import load_task
from edgekiln.tasks.task import Task
from edgekiln.weights.modules import fill, state
from edgekiln.weights.source import snapshot
from edgekiln.weights.tensor_file import Weights


@dataclass(frozen=True)
class Reference:
    model: nn.Module
    loaded_by: str


def pretrained_folder(inputs: Mapping[str, Path], hub: Mapping[str, str] | None) -> Path | None:
    """Gives the folder where `from_pretrained` finds the weights, or None if they are averaged or in a trainer's own
    format.
    """
    if hub:
        return snapshot(hub["repository"], hub["revision"], weights=True)
    return next((path.parent for role, path in inputs.items() if role.startswith("pretrained/")), None)


def load_reference(
    inputs: Mapping[str, Path],
    task_params: Mapping[str, Any],
    adapter: Mapping[str, Any] | None,
    hub: Mapping[str, str] | None,
) -> Reference:
    """Loads the whole model from a job's inputs and params. The input `base` has the weights before any adapter."""
    of_model = {key: value for key, value in task_params.items() if key not in ("part", "merge_layers")}
    task, base = load_task(inputs["source"], **of_model), Weights(inputs["base"])
    folder = pretrained_folder(inputs, hub)
    if folder and adapter is None and (own := task.load_with_library(folder)):
        return Reference(own, type(own).__module__.partition(".")[0])
    model, loaded, loaded_by = task.build(), dict[str, torch.Tensor](), "edgekiln's reader"
    if type(model).__module__.startswith("transformers.") and (folder or task.is_built_in):
        stock, loaded = _from_pretrained(task, model, base, folder)
        loaded_by = "transformers" if folder else "transformers, from the tensors that edgekiln read"
        model = stock if task.is_built_in else model  # A user's task may have changed the module that it builds.
    shapes = {name: tensor.shape for name, tensor in state(model).items()}
    given = {name: tensor for name, tensor in loaded.items() if shapes.get(name) == tensor.shape}
    # What neither has is unused, as a pooler is, or comes with the adapter.
    unset = {name: tensor for name, tensor in state(model).items() if name not in base or _resized(base, name, tensor)}
    if adapter is None:
        return Reference(fill(model, base, unset | given, by_torch=not task.is_built_in), loaded_by)

    from edgekiln.weights.adapters import attach as adapters  # peft is slow to import.

    files = adapters.AdapterFiles(tensors=inputs["adapter/tensors"], config=inputs.get("adapter/config"), **adapter)
    if adapters.is_as_peft_saves(files):
        adapters.attach_with_peft(
            fill(model, base, unset | given, by_torch=not task.is_built_in), base.base_prefix, files
        )
    else:
        adapters.attach(model, base, files, unset | given)
    return Reference(model, f"{loaded_by}, with the adapter attached by peft")


def _resized(base: Weights, name: str, tensor: torch.Tensor) -> bool:
    return base[name].shape != tensor.shape


def _from_pretrained(task: Task, ours: Any, base: Weights, folder: Path | None) -> tuple[Any, dict[str, torch.Tensor]]:
    """Gives the model, and those of its tensors that transformers found."""
    import transformers

    options: dict[str, Any] = {"config": type(ours.config).from_dict(ours.config.to_dict())}
    if task.is_built_in and not task.checkpoint_config:
        options["config"] = transformers.AutoConfig.from_pretrained(task.source, trust_remote_code=False)
        if options["config"].num_labels != ours.config.num_labels:
            options["config"].num_labels = ours.config.num_labels
    if folder is None:
        options["state_dict"] = {name: torch.from_numpy(base[name]) for name in state(ours) if name in base}
    try:
        model, report = type(ours).from_pretrained(
            folder,
            **options,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # An adapter may bring a head of another size.
            output_loading_info=True,
            use_kernels=False,
        )
    except (OSError, RuntimeError, ValueError) as error:
        raise KilnError(
            f"{folder or base.path}: transformers cannot load it ({first_line(error)}), so there is nothing to compare "
            "with. Save it again with save_pretrained."
        ) from error
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return model, {name: tensor for name, tensor in state(model).items() if name not in absent}
