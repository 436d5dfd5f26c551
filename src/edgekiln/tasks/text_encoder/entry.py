"""Registers task `text-encoder`, with its keys and the models that `init` takes for one."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from edgekiln.config.task_settings import TaskSettings
from edgekiln.documents import read_json
from edgekiln.limits import MAX_LENGTH, USUAL_LENGTH
from edgekiln.registry import TaskEntry
from edgekiln.tasks.recognition import AS_A_LAST_RESORT, BY_ITS_LIBRARY, Plan, SampleKind, SavedModel, usual_buckets
from edgekiln.tasks.samples.rows import is_ignored
from edgekiln.tasks.samples.texts import has_pairs

_LONGEST_QUESTION = 384  # With its context. It is what these models are trained on.


class Settings(TaskSettings):
    pairs: bool | None = None
    """Whether a text encoder takes two texts. Default: if it is a cross-encoder, or a sample has a `pair`."""
    truncate_dim: Annotated[int, Field(gt=0, le=MAX_LENGTH)] | None = None
    """How many dimensions `head: sentence-embedding` keeps. Default: as the source says."""
    labels: list[str] | None = None
    """Label names of a classification head. Default: those in the model's config."""
    pooling: Literal["mean", "cls"] = "mean"
    """How `head: pooled` reduces the tokens. A sentence-transformers source has its own default."""
    normalize: bool = True
    """Whether `head: pooled` scales to unit length. A sentence-transformers source has its own default."""

    @classmethod
    def check(cls, model: Any) -> None:
        if model.truncate_dim and model.head != "sentence-embedding":
            raise ValueError("`truncate_dim` needs `head: sentence-embedding`. Set it, or remove the key.")
        if model.pairs and model.head == "sentence-embedding":
            raise ValueError("a sentence embedding is of one text. Remove `pairs`.")
        if model.labels and not (model.head or "").endswith("classification"):
            raise ValueError("`labels` needs a classification `head`. Set one, or remove the labels.")
        if model.model_fields_set & {"pooling", "normalize"} and model.head != "pooled":
            raise ValueError("`pooling` and `normalize` need `head: pooled` on a text encoder. Remove them.")

    @classmethod
    def class_options(cls, model: Any) -> dict[str, Any]:
        """Label names are left out: they do not shape a graph, so taggers of equal size share theirs."""
        options = model.model_dump(include={"head", "truncate_dim"}, exclude_none=True)
        options |= model.model_dump(include={"pooling", "normalize"}, exclude_unset=True)
        if model.labels:
            options["num_labels"] = len(model.labels)
        if model.pairs is not None:
            options["pairs"] = model.pairs
        elif _samples_have_pairs(model):
            options["pairs"] = True
        if "pooling" in options and (model.checkpoints or model.adapter):
            options["retrained"] = True
        return options


def _samples_have_pairs(model: Any) -> bool:
    if is_ignored("pair", model.ignore_fields) or not model.is_built_in or _HEADS.get(model.head):
        return False
    return any(has_pairs(Path(name).expanduser()) for name in (model.calibration, model.evaluation))


def recognise(saved: SavedModel) -> Plan | None:
    from edgekiln.tasks.text_encoder.sentence_folder import SETTINGS, read_modules, read_settings

    is_cross_encoder = read_json(saved.folder / SETTINGS).get("model_type") == "CrossEncoder"
    if (modules := read_modules(saved.folder)) and not is_cross_encoder:
        why = f"It has sentence-transformers' modules: {', '.join(module for module, _ in modules)}."
        longest = read_settings(saved.folder).get("max_seq_length")
        plan = _plan(saved, {"head": "sentence-embedding"}, why, "texts", longest)
        plan.certainty, plan.if_paired = BY_ITS_LIBRARY, {}
        return plan
    if not saved.takes_only_text:
        return None
    if saved.is_for("SEQUENCE_CLASSIFICATION"):
        return _classifier(saved, is_cross_encoder)
    if saved.is_for("QUESTION_ANSWERING"):
        return _plan(saved, {"head": "question-answering"}, f"{saved.saved_as}.", "questions", _LONGEST_QUESTION)
    if saved.is_for("TOKEN_CLASSIFICATION"):
        return _plan(saved, {"head": "token-classification"}, f"{saved.saved_as}.", "texts")
    if saved.config.get("is_encoder_decoder") or not any(map(saved.is_for, ("", "MASKED_LM", "PRETRAINING"))):
        return None
    why = f"{saved.saved_as}, so it gives hidden states. `head` can add masked-lm or pooled."
    plan = _plan(saved, {}, why, "texts")
    plan.certainty = AS_A_LAST_RESORT
    return plan


def _classifier(saved: SavedModel, is_cross_encoder: bool) -> Plan:
    labels = [str(label).lower() for label in saved.config.get("id2label", {}).values()]
    is_cross_encoder |= bool(saved.config.keys() & {"sbert_ce_default_activation_function", "sentence_transformers"})
    head = {"head": "sequence-classification"}
    paired = head | {"pairs": True}
    if any("entail" in label for label in labels):
        why = f"{saved.saved_as} with a label for entailment, so it takes two texts."
        return _plan(saved, paired, why, "hypotheses")
    if len(labels) == 1 and saved.config.get("problem_type") == "regression" and not is_cross_encoder:
        return _plan(saved, paired, f"{saved.saved_as}, and gives one value for a text or for two.", "documents")
    if is_cross_encoder or len(labels) == 1:
        why = f"{saved.saved_as} and scores as a reranker does. If it takes one text, remove `pairs`."
        return _plan(saved, paired, why, "documents")
    return _plan(saved, head, f"{saved.saved_as}. If it takes two texts, set `pairs: true`.", "texts")


def _plan(saved: SavedModel, keys: dict[str, Any], why: str, samples: SampleKind, longest: int | None = None) -> Plan:
    longest = min(longest or USUAL_LENGTH, saved.token_limit, 4 * USUAL_LENGTH)  # More is slow on a phone.
    cut, rest = ({}, "is read in windows") if samples == "questions" else ({"truncate": True}, "is cut, with a warning")
    return Plan(
        {"task": "text-encoder"} | keys,
        why,
        samples,
        graphs={"encoder": {"max_length": longest} | cut},
        why_graphs=f"A text of over {longest} tokens {rest}.",
        static={"encoder_static": {"buckets": usual_buckets(longest)} | cut},
        takes_labels=keys.get("head") not in (None, "sentence-embedding"),
        if_paired={"pairs": True} if samples == "texts" else {},
    )


_HOSTS = {
    "text-encoder": "edgekiln.host.tasks.text_encoder:EncoderHost",
    "sentence-embedding": "edgekiln.host.tasks.text_encoder.sentences:SentenceHost",
    "question-answering": "edgekiln.host.tasks.text_encoder.questions:QuestionHost",
}
_HEADS = dict.fromkeys(("token-classification", "sequence-classification", "masked-lm", "pooled")) | {
    "sentence-embedding": TaskEntry(
        "edgekiln.tasks.text_encoder.sentence_embedding:SentenceEmbedding",
        hosts=_HOSTS,
        names_files=False,
        extra="sentence",
        has_clients=True,
    ),
    "question-answering": TaskEntry(
        "edgekiln.tasks.text_encoder.question_answering:QuestionAnswering",
        hosts=_HOSTS,
        names_files=False,
        has_clients=True,
    ),
}
TASKS = {
    "text-encoder": TaskEntry(
        "edgekiln.tasks.text_encoder:TextEncoder",
        hosts=_HOSTS,
        settings=Settings,
        recognise=recognise,
        heads=_HEADS,
        names_files=False,
        has_clients=True,
    )
}
