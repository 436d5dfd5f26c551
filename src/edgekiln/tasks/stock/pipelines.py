"""Reads a model's logits as transformers' pipelines do, by their own code. That is where a user's program ends."""

from collections.abc import Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from edgekiln.host.files import Scoring


def scoring_of(config: Any) -> Scoring:
    """Gives what a host must apply to a classifier's logits. Parity holds the result against the pipeline's."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def text_scores(model: Any, tokenizer: Any, logits: np.ndarray) -> np.ndarray:
    pipeline = transformers.TextClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")
    return np.array([each["score"] for each in pipeline.postprocess(_outputs(logits), top_k=None)], np.float32)


def image_scores(model: Any, processor: Any, logits: np.ndarray) -> np.ndarray:
    pipeline = transformers.ImageClassificationPipeline(model=model, image_processor=processor, device="cpu")
    with _labelled(model, range(len(logits))):  # It sorts by score, and names may come twice.
        found = pipeline.postprocess(_outputs(logits), top_k=len(logits))
    return np.array([each["score"] for each in sorted(found, key=lambda each: each["label"])], np.float32)


def token_labels(
    model: Any, tokenizer: Any, logits: np.ndarray, text: str, tokens: Mapping[str, Any], names: Sequence[str]
) -> list[dict[str, Any]]:
    """`tokens` is what the tokenizer gave for the text, with offsets and the mask of special tokens."""
    pipeline = transformers.TokenClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")
    with _labelled(model, names):
        return pipeline.postprocess([{**tokens, **_outputs(logits), "sentence": text}], ignore_labels=[])


def _outputs(logits: np.ndarray) -> dict[str, torch.Tensor]:
    return {"logits": torch.from_numpy(logits)[None]}


@contextmanager
def _labelled(model: Any, names: Sequence[Any]) -> Any:
    own = model.config.id2label
    vars(model.config)["id2label"] = dict(enumerate(names))
    try:
        yield
    finally:
        vars(model.config)["id2label"] = own
