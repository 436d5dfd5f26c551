"""Registers task `object-detection`, with its gates and the models that `init` takes for one."""

from edgekiln.config.gates import floor
from edgekiln.registry import PartKind, TaskEntry
from edgekiln.tasks.processor_settings import ProcessorSettings
from edgekiln.tasks.recognition import Plan, SavedModel


def recognise(saved: SavedModel) -> Plan | None:
    if not saved.is_for("OBJECT_DETECTION"):
        return None
    why = f"{saved.saved_as}, and has its labels and its preprocessing."
    return Plan({"task": "object-detection"}, why, "boxes", {"detector": {}})


_GATES = (
    floor("box_agreement", "Lowest share of clear boxes that both sides find.", 1, 0.95, 0.9, is_overall=True),
    floor("box_iou", "Lowest mean IoU of those boxes with the model's.", 0.999, 0.97, 0.9, is_overall=True),
)
TASKS = {
    "object-detection": TaskEntry(
        "edgekiln.tasks.detection:ObjectDetection",
        {"encoder": PartKind(is_fixed=True)},
        {"detector": "edgekiln.host.tasks.detection:DetectorHost"},
        ProcessorSettings,
        _GATES,
        recognise,
        has_clients=True,
        # The usual, quicker import hides torchvision, and RF-DETR's processor exists only for that.
        preloads={"transformers": "transformers.modeling_layers"},
    )
}
