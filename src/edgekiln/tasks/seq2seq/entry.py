"""Registers task `seq2seq`, with the models that `init` takes for one."""

from typing import Any

from edgekiln.limits import USUAL_LENGTH
from edgekiln.registry import PartKind, TaskEntry
from edgekiln.tasks.generation.settings import TEXT_GATES, GenerationSettings
from edgekiln.tasks.recognition import Plan, SavedModel, usual_buckets

_LONGEST_INPUT = 128


def recognise(saved: SavedModel) -> Plan | None:
    if not (saved.takes_only_text and saved.is_for("SEQ_TO_SEQ_CAUSAL_LM")):
        return None
    longest = min(_LONGEST_INPUT, saved.token_limit)
    slots = min(2 * longest + 16, saved.config.get("max_position_embeddings", USUAL_LENGTH))
    graphs: dict[str, dict[str, Any]] = {
        "encoder": {"part": "encoder", "buckets": usual_buckets(longest)},
        "decoder": {"part": "decoder", "cache_length": slots},
    }
    why_graphs = f"Inputs have up to {longest} tokens, and the cache holds twice that."
    return Plan(
        {"task": "seq2seq"} | saved.generation_keys(has_beams=True), f"{saved.saved_as}.", "prompts", graphs, why_graphs
    )


class Settings(GenerationSettings):
    @classmethod
    def class_options(cls, model: Any) -> dict[str, Any]:
        """The number of beams shapes the decoder's graph."""
        overrides = model.generation.overrides
        return {"beams": overrides["num_beams"] or 1} if model.is_built_in and "num_beams" in overrides else {}


TASKS = {
    "seq2seq": TaskEntry(
        "edgekiln.tasks.seq2seq:Seq2Seq",
        parts={"encoder": PartKind(), "decoder": PartKind(fed_by="encoder", has_cache=True, has_tables=True)},
        hosts={
            "seq2seq-encoder": "edgekiln.host.tasks.seq2seq:MemoryHost",
            "seq2seq": "edgekiln.host.tasks.seq2seq:Seq2SeqHost",
        },
        settings=Settings,
        gates=TEXT_GATES,
        recognise=recognise,
        names_files=False,
    )
}
