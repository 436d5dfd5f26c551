"""Reads a model's config files, and chooses its task, head and graphs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from edgekiln.errors import KilnError
from edgekiln.tasks.sentence_transformers import SETTINGS, read_json, read_modules, read_settings
from edgekiln.weights.source import is_timm

Samples = Literal["texts", "prompts", "chats", "documents", "questions", "hypotheses", "images", "audio"]

_LONGEST = 512  # Unless the model's library says otherwise. Attention over more is slow on a phone.
_PROMPT, _CACHE = 128, 512
_OTHER_ATTENTION = ("alibi", "attention_chunk_size", "kv_lora_rank", "mamba_d_state", "swiglu_limit")  # Config keys.


class NoTask(Exception):
    """Its message is the reason."""


@dataclass
class Plan:
    model: dict[str, Any]  # Its keys in config.yaml.
    why: str
    samples: Samples
    graphs: dict[str, dict[str, Any]] = field(default_factory=lambda: {"encoder": {}})
    why_graphs: str = "The input has one size, so there are no buckets."
    static: dict[str, dict[str, Any]] = field(default_factory=dict)  # In their place, for a target that needs buckets.
    recipe: str | None = None  # In place of each target's first, where the target has it.
    runtimes: tuple[str, ...] = ()  # Those that can run it.


def plan_for(folder: Path, adapter: Path | None = None) -> Plan:
    config = read_json(folder / "config.json")
    if is_timm(folder):
        if config.get("num_classes", config["pretrained_cfg"].get("num_classes")):
            return Plan({"task": "image-classifier"}, "It is a timm model with a classifier.", "images")
        return Plan({"task": "image-encoder", "head": "pooled"}, "It is a timm model without a classifier.", "images")
    from transformers.models.auto import configuration_auto, modeling_auto

    if not (kind := config.get("model_type")):
        raise NoTask("it has no config.json as transformers or timm saves it")
    if kind not in configuration_auto.CONFIG_MAPPING_NAMES:
        raise NoTask(f"transformers has no model of the type {kind}, and remote code is never run")
    name = next(iter(config.get("architectures") or ()), modeling_auto.MODEL_MAPPING_NAMES.get(kind, ""))

    def is_for(task: str) -> bool:
        known = getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").get(kind, ())
        return name in ([known] if isinstance(known, str) else known)

    saved = f"It was saved as {name}"
    is_cross_encoder = read_json(folder / SETTINGS).get("model_type") == "CrossEncoder"
    if read_modules(folder) and not is_cross_encoder:
        why = f"It has sentence-transformers' modules: {', '.join(module for module, _ in read_modules(folder))}."
        return _text(folder, {"head": "sentence-embedding"}, why, "texts", read_settings(folder).get("max_seq_length"))
    if kind == "whisper" and (is_for("FOR_SPEECH_SEQ_2_SEQ_") or is_for("")):
        graphs = {
            "encoder": {"part": "encoder"},
            "decoder": {"part": "decoder", "cache_length": config.get("max_target_positions", 448)},
        }
        return Plan(
            {"task": "whisper"} | _greedy(folder),
            f"{saved}.",
            "audio",
            graphs,
            "The cache holds the longest text of a window.",
        )
    if is_for("FOR_CTC_"):
        return Plan({"task": "ctc"}, f"{saved}.", "audio", why_graphs="The graph takes a clip of any length.")
    if is_for("FOR_IMAGE_CLASSIFICATION_"):
        return Plan({"task": "image-classifier"}, f"{saved}, and has its labels and its preprocessing.", "images")
    has_text = any(folder.glob("*token*.json")) or any(folder.glob("vocab.*"))
    has_images = any(
        "image_processor" in path.read_text("utf-8") or "image_mean" in path.read_text("utf-8")
        for path in folder.glob("*processor_config.json")
    )
    is_backbone = kind in modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES and not config.get("is_encoder_decoder")
    if is_for("") and has_images and (is_backbone or is_for("FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_")):
        return Plan(
            {"task": "image-encoder", "head": "pooled"},
            f"{saved}. Without `head`, it gives its hidden states.",
            "images",
        )
    if has_images or any(folder.glob("preprocessor_config.json")):
        hint = "; for questions about images, see docs/image-choice.md" if is_for("FOR_IMAGE_TEXT_TO_TEXT_") else ""
        raise NoTask(f"no task gives the outputs of a {name}{hint}")
    if not has_text:
        raise NoTask(f"it is a {name} with neither a tokenizer nor a processor saved beside it")
    if is_for("FOR_SEQ_TO_SEQ_CAUSAL_LM_"):
        longest = min(_PROMPT, _limit(folder))
        graphs = {
            "encoder": {"part": "encoder", "buckets": _buckets(longest)},
            "decoder": {
                "part": "decoder",
                "cache_length": min(2 * longest + 16, config.get("max_position_embeddings", _CACHE)),
            },
        }
        return Plan(
            {"task": "seq2seq"} | _greedy(folder),
            f"{saved}.",
            "prompts",
            graphs,
            f"Inputs have up to {longest} tokens, and the cache holds twice that.",
        )
    if is_for("FOR_CAUSAL_LM_"):
        return _causal(folder, saved, [folder, *([adapter] if adapter else [])])
    if is_for("FOR_SEQUENCE_CLASSIFICATION_"):
        labels = [str(label).lower() for label in config.get("id2label", {}).values()]
        is_marked = is_cross_encoder or config.keys() & {
            "sbert_ce_default_activation_function",
            "sentence_transformers",
        }
        both = {"head": "sequence-classification", "pairs": True}
        if any("entail" in label for label in labels):
            return _text(folder, both, f"{saved} with a label for entailment, so it takes two texts.", "hypotheses")
        if len(labels) == 1 and config.get("problem_type") == "regression" and not is_marked:
            return _text(folder, both, f"{saved}, and gives one value for a text or for two.", "documents")
        if is_marked or len(labels) == 1:
            return _text(
                folder,
                both,
                f"{saved} and scores as a reranker does. If it takes one text, remove `pairs`.",
                "documents",
            )
        return _text(
            folder, {"head": "sequence-classification"}, f"{saved}. If it takes two texts, set `pairs: true`.", "texts"
        )
    if is_for("FOR_QUESTION_ANSWERING_"):
        return _text(folder, {"head": "question-answering"}, f"{saved}.", "questions", min(384, _limit(folder)))
    if is_for("FOR_TOKEN_CLASSIFICATION_"):
        return _text(folder, {"head": "token-classification"}, f"{saved}.", "texts")
    if (is_for("") or is_for("FOR_MASKED_LM_") or is_for("FOR_PRETRAINING_")) and not config.get("is_encoder_decoder"):
        return _text(folder, {}, f"{saved}, so it gives hidden states. `head` can add masked-lm or pooled.", "texts")
    raise NoTask(f"no task gives the outputs of a {name}")


def _causal(folder: Path, saved: str, tokenizers: list[Path]) -> Plan:
    slots, model = min(_CACHE, _limit(folder)), dict[str, Any](task="causal-lm", **_greedy(folder))
    graph, shared = (
        {"part": "decoder", "buckets": [min(32, slots)], "cache_length": slots},
        f"The prompt and the answer share a cache of {slots} tokens.",
    )
    if not any(
        any(each.glob("chat_template.*")) or read_json(each / "tokenizer_config.json").get("chat_template")
        for each in tokenizers
    ):
        return Plan(model, f"{saved}.", "prompts", {"decoder": graph}, shared)
    model["generation"] = {"chat": True} | model.get("generation", {})
    graphs = {"decoder": graph | {"buckets": [min(_PROMPT, slots)]}}
    why = f"{shared} Add `quantization: {{budget_mb: N}}` to trade size for accuracy."
    return Plan(
        model, f"{saved}, and has a chat template.", "chats", graphs, why, recipe="int4", runtimes=_runtimes(folder)
    )


def _runtimes(folder: Path) -> tuple[str, ...]:
    """Their kernels do plain attention, perhaps in a window. Only genai's can cap the scores."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kinds, given = set(getattr(config, "layer_types", None) or ()), config.to_dict()
    is_plain = kinds <= {"full_attention", "sliding_attention"} and not any(map(given.get, _OTHER_ATTENTION))
    if not is_plain or not transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_attention_backend:
        return ()
    return ("genai",) if given.get("attn_logit_softcapping") else ("genai", "llm-runner")


def _text(folder: Path, keys: dict[str, Any], why: str, samples: Samples, longest: int | None = None) -> Plan:
    longest = min(longest or _LONGEST, _limit(folder), 4 * _LONGEST)
    cut = {} if samples == "questions" else {"truncate": True}
    rest = "is read in windows" if samples == "questions" else "is cut, with a warning"
    graphs, static = (
        {"encoder": {"max_length": longest} | cut},
        {"encoder_static": {"buckets": _buckets(longest)} | cut},
    )
    return Plan(
        {"task": "text-encoder"} | keys, why, samples, graphs, f"A text of over {longest} tokens {rest}.", static
    )


def _buckets(longest: int) -> list[int]:
    return [size for size in (32, 128) if size < longest] + [longest]


def _limit(folder: Path) -> int:
    """RoBERTa and its like count positions from after the padding id."""
    config = read_json(folder / "config.json")
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    unused = (
        config.get("pad_token_id", 1) + 1
        if any(name in config["model_type"] for name in ("roberta", "mpnet", "camembert"))
        else 0
    )
    given = read_json(folder / "tokenizer_config.json").get("model_max_length")
    return int(min(size for size in (positions - unused, given or 0, 10**6) if size > 0))


def _greedy(folder: Path) -> dict[str, Any]:
    """A release decodes greedily, so the settings of a beam search are overridden."""
    from edgekiln.tasks.generation_config import not_applied

    try:
        overrides = not_applied(folder)
    except KilnError:
        return {}  # The build says what is wrong with the file.
    return {"generation": {"overrides": overrides}} if overrides else {}
