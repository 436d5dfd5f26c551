"""Registers task `image-text`, with its gate and the models that `init` takes for one."""

from edgekiln.config.gates import floor
from edgekiln.registry import PartKind, TaskEntry
from edgekiln.tasks.recognition import Plan, SavedModel


def recognise(saved: SavedModel) -> Plan | None:
    if not (saved.is_for("ZERO_SHOT_IMAGE_CLASSIFICATION") and saved.has_tokenizer and saved.takes_images):
        return None
    return Plan(
        {"task": "image-text"},
        f"{saved.saved_as}, which embeds pictures and texts in one space.",
        "captions",
        {"vision": {"part": "vision"}, "text": {"part": "text"}},
        "Each tower is a graph, and takes one size. A longer text is cut, with a warning.",
    )


_RANKING = "Lowest share of two texts for a picture, or two pictures for a text, in the model's order."
TASKS = {
    "image-text": TaskEntry(
        "edgekiln.tasks.image_text:ImageText",
        {"vision": PartKind(is_fixed=True, takes_image=True), "text": PartKind(fed_by="vision", is_fixed=True)},
        {
            "image-tower": "edgekiln.host.tasks.image_text:ImageTowerHost",
            "image-text": "edgekiln.host.tasks.image_text:ImageTextHost",
        },
        gates=[floor("cross_ranking_agreement", _RANKING, 1, 0.99, 0.95, is_overall=True)],
        recognise=recognise,
        has_clients=True,
    )
}
