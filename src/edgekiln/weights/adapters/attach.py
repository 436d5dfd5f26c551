"""Attaches an adapter to a model, strictly: every tensor must be used and every adapted layer filled."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from torch import nn

from edgekiln.errors import KilnError, first_line, some
from edgekiln.weights.adapters.lora_metadata import stored_settings
from edgekiln.weights.checkpoints.read import Tensors, is_dropped, load
from edgekiln.weights.modules import fill, state
from edgekiln.weights.tensor_file import Weights

# These initialisations move part of the base weights into the adapter.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_USUAL_HEADS = ("classifier", "score", "qa_outputs")
# With these, what the adapter adds depends on the input or lies in new layers.
_UNMERGEABLE = ("layer_replication", "alora_invocation_tokens", "arrow_config")
_SAVED = "base_model.model."
_WRAPPED = re.compile(r"\.(base_layer|token_adapter)(?=\.)")


@dataclass(frozen=True)
class AdapterFiles:
    tensors: Path
    config: Path | None  # None for a bare file.
    alpha: float | None
    drop: Sequence[str] = ()

    @property
    def bare_alpha(self) -> float | None:
        """Gives the config's alpha, or else the one in the file's metadata."""
        stored = None if self.config else stored_settings(self.tensors).alpha
        if stored and self.alpha not in (None, stored):
            raise KilnError(
                f"{self.tensors}: its metadata gives alpha {stored:g}, and config.yaml {self.alpha:g}. "
                "Remove `adapter.alpha`, or correct the file."
            )
        return stored or self.alpha


@dataclass(frozen=True)
class Attached:
    tuned: peft.PeftModel
    replaced: Tensors  # Whole tensors that the adapter brings, under the model's names.
    carried: Tensors  # A head that this model is not built with.


def attach(model: nn.Module, base: Weights, files: AdapterFiles, given: Tensors | None = None) -> Attached:
    """Fills `model` from `given` and `base`, and attaches the adapter, in place and unmerged."""
    tensors = _read(files)
    config = _peft_config(files, files.config) if files.config else _bare_config(files, tensors)
    heads = tuple(config.modules_to_save or ()) if files.config else _USUAL_HEADS
    config.modules_to_save = None  # They are plain replacements here.
    updates = _updates(tensors, config)
    whole = {_WRAPPED.sub("", name): tensor for name, tensor in tensors.items() if name not in updates}
    root = _root(model, list(updates), base.base_prefix)

    own, prefix = state(model), f"{base.base_prefix}."
    replaced, carried = dict[str, torch.Tensor](), dict[str, torch.Tensor]()
    for saved, tensor in whole.items():
        name = next((each for each in (saved, prefix + saved, saved.removeprefix(prefix)) if each in own), None)
        if name is None:
            carried[saved] = tensor
            continue
        if tensor.shape != own[name].shape:
            raise KilnError(
                f"{files.tensors}: {name} is {list(tensor.shape)}, but the model has {list(own[name].shape)}. Give as "
                "many `labels` as the head was trained with or, if tokens were added, a resized base as `source`."
            )
        # peft trains a copy of a saved module, which unties it. It loads any other tensor into the shared one.
        sharers = [] if _is_under(name, heads) else [each for each in own if own[each] is own[name]]
        replaced = dict.fromkeys(sharers, tensor) | replaced | {name: tensor}
    if not files.config:
        carried, renamed = _as_own_head(
            carried, {name: own[name] for name in own if name not in base and name not in replaced}
        )
        replaced |= renamed
    # Only a head that this model is built without may be passed on unused.
    absent = () if any(_is_under(name, _USUAL_HEADS) for name in own) else heads + ("head",) * (not files.config)
    _refuse_unused(files, [name for name in carried if not _is_under(name, absent)])
    fill(model, base, (given or {}) | replaced)
    tuned = _inject(root, config, updates, files)
    model.eval().requires_grad_(False)
    return Attached(tuned, replaced, carried)


def _as_own_head(left: Tensors, unfilled: Tensors) -> tuple[Tensors, Tensors]:
    """Gives what is left, and what fills the model's head: one layer that a script has saved under its own name."""
    ours, theirs = ({name.rpartition(".")[2]: (name, x.shape) for name, x in each.items()} for each in (unfilled, left))
    is_one_layer = all(len({name.rpartition(".")[0] for name in each}) == 1 for each in (unfilled, left))
    if is_one_layer and {key: ours[key][1] for key in ours} == {key: theirs[key][1] for key in theirs}:
        return {}, {ours[key][0]: left[theirs[key][0]] for key in ours}
    return left, {}


def is_as_peft_saves(files: AdapterFiles) -> bool:
    """Otherwise peft has no loader for it, or would pass over its tensors."""
    return bool(files.config) and {_SAVED + name for name in _read(files)} == load(files.tensors).keys()


def attach_with_peft(model: nn.Module, base_prefix: str, files: AdapterFiles) -> None:
    """Attaches the adapter by peft's own loader, for the reference. `attach` has already checked that it fits."""
    assert files.config
    config = _peft_config(files, files.config)
    root = _root(model, list(_updates(_read(files), config)), base_prefix)
    with warnings.catch_warnings(action="ignore"):
        peft.PeftModel.from_pretrained(root, files.tensors.parent, config=config)
    model.eval().requires_grad_(False)


def _updates(tensors: Tensors, config: peft.PeftConfig) -> Tensors:
    marks = (PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type], "trainable_tokens")
    return {name: tensor for name, tensor in tensors.items() if any(mark in name for mark in marks)}


def _is_under(name: str, modules: tuple[str, ...]) -> bool:
    return any(part.endswith(modules) for part in name.split(".")[:-1])


def _read(files: AdapterFiles) -> Tensors:
    content = load(path := files.tensors)
    if not (isinstance(content, dict) and all(isinstance(value, torch.Tensor) for value in content.values())):
        raise KilnError(f"{path}: is not a file of adapter tensors. Save the adapter with save_pretrained.")
    tensors = {}
    for name, tensor in ((name, x) for name, x in content.items() if not is_dropped(name, files.drop)):
        if not tensor.isfinite().all():
            raise KilnError(f"{path}: {name} holds NaN or infinity. Use an earlier save of the adapter.")
        name = re.sub(r"\.(lora_[AB])(\.default)?(\.weight)?$", r".\1.weight", name.replace("_orig_mod.", ""))
        # Spellings of a live PEFT model, whose state dict has a saved module both as it was and as trained.
        if ".original_module." not in name:
            tensors[re.sub(r"\.modules_to_save\.\w+", "", name.removeprefix(_SAVED))] = tensor.float()
    return tensors


def _peft_config(files: AdapterFiles, path: Path) -> peft.PeftConfig:
    if files.alpha is not None:
        raise KilnError(f"{path}: sets its own alpha. Remove `adapter.alpha` from config.yaml.")
    try:
        given = json.loads(path.read_bytes())
        with warnings.catch_warnings(action="ignore"):
            config = peft.PeftConfig.from_peft_type(**given)
    except (ValueError, KeyError, TypeError) as error:
        raise KilnError(f"{path}: is not a PEFT config ({first_line(error)}). Save the adapter again.") from error
    if unknown := [key for key, value in given.items() if value and not hasattr(config, key)]:
        raise KilnError(f"{path}: peft {peft.__version__} does not know `{unknown[0]}`. Upgrade peft, or remove it.")
    cause = next((f"`{key}`" for key in _UNMERGEABLE if given.get(key)), config.is_prompt_learning and "a prompt")
    if cause:
        raise KilnError(
            f"{path}: an adapter with {cause} adds to the architecture and cannot be merged. Use plain LoRA."
        )
    config.task_type = None  # It only picks a wrapper, which the model is not called through.
    start = getattr(config, "init_lora_weights", True)
    if str(start).lower().startswith(_CHANGES_BASE):
        raise KilnError(
            f"{path}: a '{start}' adapter fits only the base that its initialisation changed. Save it as plain "
            "LoRA: save_pretrained(..., path_initial_model_for_weight_conversion=...)."
        )
    return config


def _bare_config(files: AdapterFiles, tensors: Tensors) -> peft.LoraConfig:
    if files.bare_alpha is None:
        raise KilnError(
            f"{files.tensors}: this bare file does not store alpha. Write adapter: {{path: ..., alpha: N}}."
        )
    ranks = {n.removesuffix(".lora_A.weight"): len(t) for n, t in tensors.items() if n.endswith(".lora_A.weight")}
    if not ranks:
        raise KilnError(f"{files.tensors}: holds no lora_A and lora_B pairs. Whole weights go under `checkpoints`.")
    stored = stored_settings(files.tensors)
    if stored.rank and stored.rank not in ranks.values():
        raise KilnError(
            f"{files.tensors}: its metadata gives rank {stored.rank:g}, which no tensor has. Save it again."
        )
    return peft.LoraConfig(
        target_modules="|".join(map(re.escape, ranks)),
        rank_pattern={f"^{re.escape(name)}": rank for name, rank in ranks.items()},
        lora_alpha=files.bare_alpha,
        use_rslora=stored.is_rslora,
    )


class _Headless(nn.Module):
    """A backbone, under the names that it has in a model with a head."""

    def __init__(self, prefix: str, backbone: Any) -> None:
        super().__init__()
        self.add_module(prefix, backbone)
        self.config, self.get_input_embeddings = backbone.config, backbone.get_input_embeddings


def _root(model: nn.Module, names: list[str], base_prefix: str) -> nn.Module:
    """Gives the module that the adapter's names start from: it may have been trained with or without a head."""
    roots = [model]
    if base_prefix:
        roots.append(getattr(model, base_prefix, None) or _Headless(base_prefix, model))

    def adapted(root: nn.Module) -> int:
        layers = tuple(name.rpartition(".")[0] + "." for name in state(root))
        return sum(name.startswith(layers) for name in names)

    return max(roots, key=adapted)


def _inject(root: nn.Module, config: peft.PeftConfig, updates: Tensors, files: AdapterFiles) -> peft.PeftModel:
    try:
        with warnings.catch_warnings(action="ignore"):
            tuned = peft.PeftModel(root, config)
            # Marked, to see afterwards which of them the file has filled. peft may rename tensors as it loads them.
            for tensor in (fresh := _updates(dict(tuned.named_parameters()), config)).values():
                tensor.data.fill_(torch.nan)
            result = peft.set_peft_model_state_dict(tuned, {_SAVED + name: tensor for name, tensor in updates.items()})
    except (ValueError, RuntimeError, KeyError, TypeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise KilnError(f"{files.tensors}: does not fit the model ({cause}). Check `source` and `head`.") from error
    _refuse_unused(files, [name.removeprefix(_SAVED) for name in result.unexpected_keys])
    if missing := [name.removeprefix(_SAVED) for name, tensor in fresh.items() if tensor.isnan().any()]:
        raise KilnError(f"{files.tensors}: lacks {some(missing)}. Check that `head` is the one it was trained with.")
    return tuned


def _refuse_unused(files: AdapterFiles, names: list[str]) -> None:
    if names:
        raise KilnError(
            f"{files.tensors}: the model has no place for {some(names)}. "
            "Check that `source` and `head` are what the adapter was trained on, or name them in `adapter.drop`."
        )
