"""Holds the keys that the entries of detection and segmentation share."""

from typing import Any

from edgekiln.config.task_settings import TaskSettings


class ProcessorSettings(TaskSettings):
    labels: list[str] | None = None
    """Label names of a classification head. Default: those in the model's config."""
    processor: dict[str, Any] = {}
    """Settings that replace those of a detector's or a segmenter's image processor, such as its `size`."""

    @classmethod
    def class_options(cls, model: Any) -> dict[str, Any]:
        if not model.is_built_in:
            return {}
        given = {"num_labels": len(model.labels or ()), "processor": model.processor}
        return {key: value for key, value in given.items() if value}
