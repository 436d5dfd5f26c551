"""Attaching an adapter to a model, strictly: every tensor must be used and every adapted layer filled."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from edgekiln.errors import KilnError, first_line, some
from edgekiln.weights.modules import fill, state, ties
from edgekiln.weights.read import Tensors, load
from edgekiln.weights.tensor_file import Weights

# These initialisations move part of the base weights into the adapter.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_USUAL_HEADS = ("classifier", "score")


@dataclass(frozen=True)
class AdapterFiles:
    tensors: Path
    config: Path | None  # None for a bare file.
    alpha: float | None


@dataclass(frozen=True)
class Attached:
    layers: dict[str, BaseTunerLayer]
    replaced: Tensors  # Whole tensors that the adapter brings, under the model's names.
    carried: Tensors  # A head that this model is not built with.


def attach(model: nn.Module, base: Weights, files: AdapterFiles) -> Attached:
    """Fill `model` from `base` and attach the adapter, in place and unmerged."""
    tensors = _read(files.tensors)
    config = _peft_config(files, files.config) if files.config else _bare_config(files, tensors)
    heads = tuple(config.modules_to_save or ()) if files.config else _USUAL_HEADS
    config.modules_to_save = None  # They are plain replacements here.
    marks = (PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type], "trainable_tokens")
    updates = {name: tensor for name, tensor in tensors.items() if any(mark in name for mark in marks)}
    whole = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items() if name not in updates}
    root = _root(model, list(updates), base.base_prefix)

    own = state(model)
    own_name = {id(tensor): name for name, tensor in reversed(own.items())}
    known = state(root) | own
    replaced = {own_name[id(known[name])]: tensor for name, tensor in whole.items() if name in known}
    carried = {name: tensor for name, tensor in whole.items() if name not in known}
    # Only a head that this model is built without may be passed on unused.
    absent = () if any(_is_under(name, _USUAL_HEADS) for name in own) else heads
    _refuse_unused(files, [name for name in carried if not _is_under(name, absent)])
    for name, tensor in replaced.items():
        if tensor.shape != own[name].shape:
            raise KilnError(
                f"{files.tensors}: {name} is {list(tensor.shape)}, but the model has {list(own[name].shape)}. "
                "Give as many `labels` as the head was trained with."
            )
    fill(model, base, replaced)
    _inject(root, config, updates, files)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
    _refuse_tied(own, layers, replaced, base, files)
    model.eval().requires_grad_(False)
    return Attached(layers, replaced, carried)


def _is_under(name: str, modules: tuple[str, ...]) -> bool:
    return any(part.endswith(modules) for part in name.split(".")[:-1])


def _read(path: Path) -> Tensors:
    content = load(path)
    if not (isinstance(content, dict) and all(isinstance(value, torch.Tensor) for value in content.values())):
        raise KilnError(f"{path}: is not a file of adapter tensors. Save the adapter with save_pretrained.")
    tensors = {}
    for name, tensor in content.items():
        if not tensor.isfinite().all():
            raise KilnError(f"{path}: {name} holds NaN or infinity. Use an earlier save of the adapter.")
        name = re.sub(r"\.(lora_[AB])(\.default)?(\.weight)?$", r".\1.weight", name.replace("_orig_mod.", ""))
        # Spellings of a live PEFT model, whose state dict has a saved module both as it was and as trained.
        if ".original_module." not in name:
            tensors[re.sub(r"\.modules_to_save\.\w+", "", name.removeprefix("base_model.model."))] = tensor.float()
    return tensors


def _peft_config(files: AdapterFiles, path: Path) -> peft.PeftConfig:
    if files.alpha is not None:
        raise KilnError(f"{path}: sets its own alpha. Remove `adapter.alpha` from config.yaml.")
    try:
        config = peft.PeftConfig.from_peft_type(**json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError) as error:
        raise KilnError(f"{path}: is not a PEFT config ({first_line(error)}). Save the adapter again.") from error
    if config.is_prompt_learning or getattr(config, "layer_replication", None):
        raise KilnError(f"{path}: this kind of adapter adds to the architecture and cannot be merged. Use LoRA.")
    start = getattr(config, "init_lora_weights", True)
    if str(start).lower().startswith(_CHANGES_BASE):
        raise KilnError(
            f"{path}: a '{start}' adapter fits only the base that its initialisation changed. Save it as plain "
            "LoRA: save_pretrained(..., path_initial_model_for_weight_conversion=...)."
        )
    return config


def _bare_config(files: AdapterFiles, tensors: Tensors) -> peft.LoraConfig:
    if files.alpha is None:
        raise KilnError(f"{files.tensors}: a bare file does not store alpha. Write adapter: {{path: ..., alpha: N}}.")
    ranks = {n.removesuffix(".lora_A.weight"): len(t) for n, t in tensors.items() if n.endswith(".lora_A.weight")}
    if not ranks:
        raise KilnError(f"{files.tensors}: holds no lora_A and lora_B pairs. Whole weights go under `checkpoints`.")
    return peft.LoraConfig(
        target_modules="|".join(map(re.escape, ranks)),
        rank_pattern={f"^{re.escape(name)}": rank for name, rank in ranks.items()},
        lora_alpha=files.alpha,
    )


def _root(model: nn.Module, names: list[str], base_prefix: str) -> nn.Module:
    """The module that the adapter's names start from: it may have been trained with or without a head."""
    roots = [model]
    if base_prefix:
        roots.append(getattr(model, base_prefix, None) or nn.ModuleDict({base_prefix: model}))

    def adapted(root: nn.Module) -> int:
        layers = tuple(name.rpartition(".")[0] + "." for name in state(root))
        return sum(name.startswith(layers) for name in names)

    return max(roots, key=adapted)


def _inject(root: nn.Module, config: peft.PeftConfig, updates: Tensors, files: AdapterFiles) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(config, root)
            expected = peft.get_peft_model_state_dict(root, save_embedding_layers=False)
            result = peft.set_peft_model_state_dict(root, dict(updates))
    except (ValueError, RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:300]
        raise KilnError(f"{files.tensors}: does not fit the model ({cause}). Check `source` and `head`.") from error
    _refuse_unused(files, list(result.unexpected_keys))
    mark = PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type]
    if missing := [name for name in expected if mark in name and name not in updates]:
        raise KilnError(f"{files.tensors}: lacks {some(missing)}. Check that `head` is the one it was trained with.")


def _refuse_unused(files: AdapterFiles, names: list[str]) -> None:
    if names:
        raise KilnError(
            f"{files.tensors}: the model has no place for {some(names)}. "
            "Check that `source` and `head` are what the adapter was trained on."
        )


def _refuse_tied(
    own: Tensors, layers: dict[str, BaseTunerLayer], replaced: Tensors, base: Weights, files: AdapterFiles
) -> None:
    """Merging into a tensor that two layers share would change the layer that has no adapter."""
    for alias, first in ties(own).items():
        moved = first in replaced and not torch.equal(replaced[first], torch.from_numpy(base[first]))
        if moved or any(name.rpartition(".")[0] in layers for name in (alias, first) if name.endswith("weight")):
            raise KilnError(
                f"{files.tensors}: changes {first} or {alias}, which the model ties. "
                "Train on a source with tie_word_embeddings false, or ship it without this `head`."
            )
