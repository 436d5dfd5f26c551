"""Reads a model's generation config. Each setting that changes the result is applied by the host, or refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from pydantic import ValidationError

from edgekiln.errors import KilnError, first_line, nearest
from edgekiln.host.generation.settings import Beams, Sampling, ScoreRules

FILE = "generation_config.json"
# The caller of a host gives the length. The others are read elsewhere, or do not change the tokens.
_OTHERWISE_MET = (
    "max_length max_new_tokens eos_token_id bos_token_id pad_token_id decoder_start_token_id renormalize_logits "
    "remove_invalid_values use_cache cache_implementation cache_config max_cache_len compile_config disable_compile "
    "continuous_batching_config prefill_chunk_size low_memory return_dict_in_generate transformers_version use_mtp "
    "prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind is_assistant speculation_type"
)
_ONLY_SAMPLING = "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff"
_ONLY_BEAMS = "length_penalty early_stopping num_beam_groups diversity_penalty num_return_sequences"
_HARMLESS = frozenset(f"{_OTHERWISE_MET} {_ONLY_SAMPLING} {_ONLY_BEAMS}".split())
_NEUTRAL = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
}  # For the rest, it is 0 or null.


def read_generation_config(source: Path, overrides: Mapping[str, Any], *, has_beams: bool = False) -> Any:
    config, known = _read(source), transformers.GenerationConfig().to_dict()
    for key, value in overrides.items():
        if key not in known:
            raise KilnError(f"config.yaml: `generation.overrides` has the unknown key '{key}'. {nearest(key, known)}")
        setattr(config, key, value)
    for key in _not_applied(config, has_beams):
        raise KilnError(
            f"{source / FILE}: sets `{key}` to {getattr(config, key)}, which the host does not apply, so its texts "
            f"would differ from those of `generate`. To ship without it, set `generation.overrides: {{{key}: "
            f"{_NEUTRAL.get(key, 'null')}}}` on the model."
        )
    return config


def not_applied(source: Path, *, has_beams: bool) -> dict[str, Any]:
    """Gives the overrides without which the model is refused."""
    return {key: _NEUTRAL.get(key) for key in _not_applied(_read(source), has_beams)}


def _not_applied(config: Any, has_beams: bool) -> list[str]:
    keys = transformers.GenerationConfig().to_dict().keys() - _HARMLESS - ScoreRules.model_fields.keys()
    if has_beams and (config.num_beams or 1) != 1:
        keys = keys - {"num_beams"} | {"num_beam_groups"}
    active = (key for key in sorted(keys) if not key.startswith(("_", "output_", "assistant_", "num_assistant_")))
    return [key for key in active if (value := getattr(config, key)) and value != _NEUTRAL.get(key)]


def _read(source: Path) -> Any:
    """Reads the generation config as `from_pretrained` finds it, which for older models is inside config.json."""
    kind = transformers.GenerationConfig
    try:
        if (source / FILE).exists():
            return kind.from_pretrained(source)
        if (source / "config.json").exists():
            return kind.from_pretrained(source, config_file_name="config.json", _from_model_config=True)
    except (OSError, ValueError, TypeError) as error:
        raise KilnError(f"{source / FILE}: cannot be read ({first_line(error)}). Save it again.") from error
    return kind()


def score_rules(config: Any) -> ScoreRules:
    return _settings(ScoreRules, config)


def saved_beams(source: Path) -> int:
    return beams(_read(source)).num_beams


def beams(config: Any) -> Beams:
    return _settings(Beams, config) if (config.num_beams or 1) != 1 else Beams()


def sampling(config: Any) -> Sampling:
    return _settings(Sampling, config)


def _settings(kind: Any, config: Any) -> Any:
    given = {key: value for key in kind.model_fields if (value := getattr(config, key)) is not None}
    try:
        return kind(**given)
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise KilnError(f"{FILE}: `{key}` cannot be {given[str(key)]}. Correct it there, or override it.") from error
