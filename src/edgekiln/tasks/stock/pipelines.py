"""Reads a model's logits as transformers' pipelines do, by their own code. That is where a user's program ends."""

import copy
import warnings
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


def entities(
    model: Any, tokenizer: Any, text: str, names: Sequence[str], limit: int, stride: int
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Runs the whole pipeline on a text of any length. It gives the logits of all windows, and the entities."""
    tokenizer = copy.deepcopy(tokenizer)  # The pipeline pads the last window.
    tokenizer.model_max_length, tokenizer.pad_token = limit, tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
    pipeline = transformers.TokenClassificationPipeline(model=model, tokenizer=tokenizer, device="cpu")
    before, _, after = pipeline._sanitize_parameters(aggregation_strategy="first", stride=stride)
    before["tokenizer_params"] |= {"padding_side": "right", "return_attention_mask": True}
    windows = [pipeline._forward(window) for window in pipeline.preprocess(text, **before)]
    with _labelled(model, names), warnings.catch_warnings(action="ignore"):  # It warns of tokenizers without ##.
        found = pipeline.postprocess(windows, **after)
    return np.concatenate([window["logits"][window["attention_mask"] > 0].numpy() for window in windows]), found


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
