"""Stock transformers modules, built from a config with no weights and no remote code."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.initialization import no_init_weights

from edgekiln.errors import KilnError, first_line
from edgekiln.weights.layout import Layout
from edgekiln.weights.modules import variant_of


def read_config(source: Path, from_checkpoint: dict[str, Any]) -> Any:
    """A checkpoint's whole config replaces the source's; a partial one changes the keys that both have."""
    path = source / "config.json"
    try:
        values = from_checkpoint if "model_type" in from_checkpoint else json.loads(path.read_bytes())
        values = values | {key: value for key, value in from_checkpoint.items() if key in values}
        return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    except (OSError, ValueError, KeyError) as error:
        raise KilnError(
            f"{path}: is not the config of a model that transformers has ({first_line(error)}). Remote code is "
            "never run: point `source` at a stock model, or write a task of your own."
        ) from error


def build(kind: Any, config: Any, *, pooler: bool = True) -> nn.Module:
    """With eager attention, whose operators are all plain to see."""
    config._attn_implementation = "eager"
    optional = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    with no_init_weights():
        model = kind(config, **({"add_pooling_layer": pooler} if optional else {}))
    model.tie_weights()
    return model.float().eval()


def layout(model: Any, base: Any) -> Layout:
    """Checkpoints may come from this model, from the class that the source was saved as, or from the base."""
    config = model.config
    saved_as = [getattr(transformers, name, None) for name in config.architectures or ()]
    with torch.device("meta"):
        others = [build(kind, config) for kind in (*saved_as, base) if kind] + [build(base, config, pooler=False)]
    renames = [
        (pattern, mapping.target_patterns[0])
        for mapping in get_model_conversion_mapping(model)
        if isinstance(mapping, WeightRenaming)
        for pattern in mapping.source_patterns
    ]
    variants = [variant_of(module) for module in (model, *others)]
    distinct = [variant for index, variant in enumerate(variants) if variant not in variants[:index]]
    return Layout(variants=distinct, base_prefix=model.base_model_prefix, renames=renames)


def read_tokenizer(source: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise KilnError(f"{source}: no usable tokenizer ({first_line(error)}). Save one into `source`.") from error
    # Without its files, transformers makes up a tokenizer that knows only the special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise KilnError(f"{source}: has no tokenizer.json or vocabulary. Save the tokenizer into `source`.")
    return tokenizer
