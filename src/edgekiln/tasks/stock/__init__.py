"""Builds stock transformers modules from a config, with no weights and no remote code."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.initialization import no_init_weights

from edgekiln.errors import KilnError, first_line
from edgekiln.tasks.stock.tokenizer_files import is_portable
from edgekiln.weights.layout import Layout, StockClass, Variant
from edgekiln.weights.modules import optional_tensors, variant_of


def read_config(source: Path, from_checkpoint: dict[str, Any], num_labels: int | None = None) -> Any:
    """A config that transformers saved with the checkpoint replaces the source's; any other is laid over it."""
    path = source / "config.json"
    try:
        is_whole = from_checkpoint.keys() >= {"model_type", "architectures"}
        values = from_checkpoint if is_whole else json.loads(path.read_bytes())
        kind = transformers.CONFIG_MAPPING[values["model_type"]]
        config = kind.from_dict(values if is_whole else _overlaid(kind, values, from_checkpoint))
    except (OSError, ValueError, KeyError) as error:
        raise KilnError(
            f"{path}: is not the config of a model that transformers has ({first_line(error)}). Remote code is "
            "never run: point `source` at a stock model, or write a task of your own."
        ) from error
    if num_labels:
        config.num_labels = num_labels
    return config


def _overlaid(kind: Any, values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Takes every key that the config class understands, also under an older name, and leaves training settings."""
    defaults = kind().to_dict() if changes else {}
    for key, value in changes.items():
        key = kind.attribute_map.get(key, key)
        if key in ("model_type", "dtype", "torch_dtype"):
            continue
        if key in defaults or key in values:
            values = values | {key: value}
            continue
        alone = kind.from_dict({key: value}).to_dict()
        if affected := [name for name in defaults if alone.get(name) != defaults[name]]:
            values = {name: kept for name, kept in values.items() if name not in affected} | {key: value}
    return values


def build(kind: Any, config: Any, *, pooler: bool = True) -> nn.Module:
    """Builds a model with eager attention, whose operators are all plain to see."""
    _check_is_native(config)
    config._attn_implementation = "eager"
    optional = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    with no_init_weights():
        model = kind(config, **({"add_pooling_layer": pooler} if optional else {}))
    model.tie_weights()
    return model.float().eval()


def use_static_experts(model: Any) -> None:
    """Has a mixture of experts gather each token's weights, where it would sort the tokens by expert."""
    if is_stock(model) and model._can_set_experts_implementation():
        model.set_experts_implementation("batched_mm")


def _check_is_native(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise KilnError("config.json: has a `quantization_config`. Point `source` at the unquantized model.")
    if getattr(config, "attention_type", None) == "block_sparse":
        raise KilnError(
            "config.json: with `attention_type: block_sparse`, the model attends sparsely on a long text, and turns to "
            "full attention for good at its first short one. No graph can do that. Set it to original_full there."
        )
    remote = (name for auto, name in getattr(config, "auto_map", {}).items() if auto.startswith("AutoModel"))
    if unknown := [name for name in remote if not hasattr(transformers, name.rpartition(".")[2])]:
        raise KilnError(
            f"config.json: its `auto_map` names {unknown[0]}, and remote code is never run. Write a task of your own "
            f"or, if you use the model as a stock {config.model_type}, remove `auto_map`."
        )


def layout(model: Any, base: Any = None) -> Layout:
    """Checkpoints may come from this model, from the class that the source was saved as, or from the `base` class."""
    config, others = model.config, []
    saved_as = [getattr(transformers, name, None) for name in config.architectures or ()]
    if base:
        with torch.device("meta"):
            others = [build(kind, config) for kind in (*saved_as, base) if kind] + [build(base, config, pooler=False)]
    variants = [_variant(module) for module in (model, *others)]
    distinct = [variant for index, variant in enumerate(variants) if variant not in variants[:index]]
    return Layout(variants=distinct, base_prefix=model.base_model_prefix, renames=_renames(model))


def own_layout(model: nn.Module) -> Layout:
    """Gives the layout of a user's module that is, or has inside it, a model of transformers'."""
    if is_stock(model):
        return layout(model)
    renames = [pair for module in model.modules() if is_stock(module) for pair in _renames(module)]
    return Layout(variants=[variant_of(model)], renames=list(dict.fromkeys(renames)))


def unplaced_id(model: nn.Module) -> int | None:
    """RoBERTa, M2M100 and their like count positions by the tokens, and give the padding token none. This is its id."""
    tables = (module for name, module in model.named_modules() if name.endswith(("position_embeddings", "_positions")))
    return next((table.padding_idx for table in tables if getattr(table, "padding_idx", None) is not None), None)


@contextmanager
def attention(model: Any, name: str) -> Iterator[None]:
    """Has the model use the attention function that transformers knows by this name."""
    own, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        yield
    finally:
        model.config._attn_implementation = own


def is_stock(model: nn.Module) -> bool:
    return isinstance(model, transformers.PreTrainedModel) and type(model).__module__.startswith("transformers.")


def _variant(model: Any) -> Variant:
    variant = variant_of(model)
    if not is_stock(model):
        return variant
    completes = model._keys_to_ignore_on_save or optional_tensors(model).difference(variant.ties)
    # A renaming that belongs to a sub-model, such as a backbone, is written for names without the path to it.
    mappings = get_model_conversion_mapping(model)
    if completes or any(type(each) is not WeightRenaming or each.scope_prefix is not None for each in mappings):
        config = json.loads(json.dumps(model.config.to_dict(), default=str).replace("Infinity", "1e308"))
        variant.stock_class = StockClass(name=type(model).__name__, config=config | {"_name_or_path": ""})
    return variant


def _renames(model: Any) -> list[tuple[str, str]]:
    """Gives the conversions that are plain substitutions, for which a checkpoint need not go through transformers."""
    plain = (mapping for mapping in get_model_conversion_mapping(model) if type(mapping) is WeightRenaming)
    return [(pattern, mapping.target_patterns[0]) for mapping in plain for pattern in mapping.source_patterns]


def read_tokenizer(source: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise KilnError(f"{source}: no usable tokenizer ({first_line(error)}). Save one into `source`.") from error
    # Without its files, transformers makes up a tokenizer that knows only the special tokens.
    if not is_portable(tokenizer) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise KilnError(f"{source}: has no tokenizer.json or vocabulary. Save the tokenizer into `source`.")
    return tokenizer
