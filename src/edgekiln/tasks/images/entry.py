"""Registers the tasks `image-classifier` and `image-encoder`, with their keys and the models that `init` takes."""

from typing import Any

from edgekiln.config.task_settings import TaskSettings
from edgekiln.registry import PartKind, TaskEntry
from edgekiln.tasks.recognition import AS_A_LAST_RESORT, BY_ITS_LIBRARY, Plan, SavedModel


class ClassifierSettings(TaskSettings):
    labels: list[str] | None = None
    """Label names of a classification head. Default: those in the model's config."""

    @classmethod
    def class_options(cls, model: Any) -> dict[str, Any]:
        return {"num_labels": len(model.labels)} if model.labels else {}


class EncoderSettings(TaskSettings):
    @classmethod
    def class_options(cls, model: Any) -> dict[str, Any]:
        return {"head": model.head} if model.head else {}


def recognise_classifier(saved: SavedModel) -> Plan | None:
    keys = {"task": "image-classifier"}
    if _timm_classes(saved):
        return Plan(keys, "It is a timm model with a classifier.", "images", certainty=BY_ITS_LIBRARY)
    if _timm_classes(saved) is None and saved.is_for("IMAGE_CLASSIFICATION"):
        why = f"{saved.saved_as}, and has its labels and its preprocessing."
        return Plan(keys, why, "images", folders_are_labels=saved.config.get("problem_type") != "regression")
    return None


def recognise_encoder(saved: SavedModel) -> Plan | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_MAPPING_NAMES

    keys = {"task": "image-encoder", "head": "pooled"}
    if _timm_classes(saved) == 0:
        return Plan(keys, "It is a timm model without a classifier.", "images", certainty=BY_ITS_LIBRARY)
    is_backbone = saved.model_type in MODEL_FOR_IMAGE_MAPPING_NAMES and not saved.config.get("is_encoder_decoder")
    if saved.is_for("") and saved.takes_images and (is_backbone or saved.is_for("ZERO_SHOT_IMAGE_CLASSIFICATION")):
        why = f"{saved.saved_as}. Without `head`, it gives its hidden states."
        if not saved.is_for("ZERO_SHOT_IMAGE_CLASSIFICATION"):
            return Plan(keys, why, "images")
        return Plan(keys, f"{why} This is only its image tower.", "images", certainty=AS_A_LAST_RESORT)
    return None


def _timm_classes(saved: SavedModel) -> int | None:
    """Gives the number of classes of a timm model, and None for any other."""
    from edgekiln.weights.source import is_timm

    if not is_timm(saved.folder):
        return None
    return saved.config.get("num_classes", saved.config["pretrained_cfg"].get("num_classes")) or 0


_PARTS = {"encoder": PartKind(is_fixed=True, takes_image=True)}
_HOSTS = {"image": "edgekiln.host.tasks.images:ImageHost"}
TASKS = {
    "image-classifier": TaskEntry(
        "edgekiln.tasks.images:ImageClassifier",
        _PARTS,
        _HOSTS,
        ClassifierSettings,
        recognise=recognise_classifier,
        has_clients=True,
    ),
    "image-encoder": TaskEntry(
        "edgekiln.tasks.images:ImageEncoder",
        _PARTS,
        _HOSTS,
        EncoderSettings,
        recognise=recognise_encoder,
        heads={"pooled": None},
        has_clients=True,
    ),
}
