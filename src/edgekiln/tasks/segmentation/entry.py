"""Registers task `image-segmentation`, with its gates and the models that `init` takes for one."""

from edgekiln.config.gates import floor
from edgekiln.registry import PartKind, TaskEntry
from edgekiln.tasks.processor_settings import ProcessorSettings
from edgekiln.tasks.recognition import Plan, SavedModel


def recognise(saved: SavedModel) -> Plan | None:
    if not saved.is_for("SEMANTIC_SEGMENTATION"):
        return None
    why = f"{saved.saved_as}, and has its labels and its preprocessing."
    return Plan({"task": "image-segmentation"}, why, "masks", {"segmenter": {}})


_GATES = (
    floor("pixel_agreement", "Lowest share of pixels with the model's label.", 0.9999, 0.995, 0.97, is_overall=True),
    floor("class_iou_min", "Lowest IoU of any label's pixels with the model's.", 0.99, 0.9, 0.7, is_overall=True),
)
TASKS = {
    "image-segmentation": TaskEntry(
        "edgekiln.tasks.segmentation:ImageSegmentation",
        {"encoder": PartKind(is_fixed=True)},
        {"segmenter": "edgekiln.host.tasks.segmentation:SegmenterHost"},
        ProcessorSettings,
        _GATES,
        recognise,
        has_clients=True,
    )
}
