"""Registers task `causal-lm`, with the models that `init` takes for one."""

from pathlib import Path
from typing import Any, Literal

from edgekiln.documents import read_json
from edgekiln.registry import PartKind, TaskEntry
from edgekiln.tasks.generation.settings import TEXT_GATES, GenerationSettings
from edgekiln.tasks.recognition import Plan, SavedModel

_PLAIN_CHUNK, _CHAT_CHUNK, _CACHE = 32, 128, 512
_OTHER_ATTENTION = ("alibi", "attention_chunk_size", "kv_lora_rank", "mamba_d_state", "swiglu_limit")  # Config keys.


def recognise(saved: SavedModel) -> Plan | None:
    if not (saved.takes_only_text and saved.is_for("CAUSAL_LM")):
        return None
    slots, keys = min(_CACHE, saved.token_limit), dict[str, Any](task="causal-lm", **saved.generation_keys())
    is_chat = any(map(_has_chat_template, filter(None, (saved.folder, saved.adapter))))
    chunk = min(_CHAT_CHUNK if is_chat else _PLAIN_CHUNK, slots)
    graphs = {"decoder": {"part": "decoder", "buckets": [chunk], "cache_length": slots}}
    why_graphs = f"The prompt and the answer share a cache of {slots} tokens."
    if not is_chat:
        return Plan(keys, f"{saved.saved_as}.", "prompts", graphs, why_graphs)
    keys["generation"] = {"chat": True} | keys.get("generation", {})
    return Plan(
        keys,
        f"{saved.saved_as}, and has a chat template.",
        "chats",
        graphs,
        f"{why_graphs} Add `quantization: {{budget_mb: N}}` to trade size for accuracy.",
        recipe="int4",
        attention=_attention(saved.folder),
    )


def _has_chat_template(folder: Path) -> bool:
    return any(folder.glob("chat_template.*")) or bool(read_json(folder / "tokenizer_config.json").get("chat_template"))


def _attention(folder: Path) -> Literal["plain", "capped"] | None:
    """A runtime's kernel does plain attention, perhaps in a window. Some can also cap the scores."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kinds, given = set(getattr(config, "layer_types", None) or ()), config.to_dict()
    is_plain = kinds <= {"full_attention", "sliding_attention"} and not any(map(given.get, _OTHER_ATTENTION))
    if not is_plain or not transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_attention_backend:
        return None
    return "capped" if given.get("attn_logit_softcapping") else "plain"


TASKS = {
    "causal-lm": TaskEntry(
        "edgekiln.tasks.causal_lm:CausalLM",
        parts={"decoder": PartKind(has_cache=True, has_tables=True, is_language_model=True)},
        hosts={"causal-lm": "edgekiln.host.tasks.causal_lm:CausalHost"},
        settings=GenerationSettings,
        gates=TEXT_GATES,
        recognise=recognise,
        names_files=False,
    )
}
