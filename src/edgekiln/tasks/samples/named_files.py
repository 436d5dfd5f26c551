"""Lists the files that a manifest names, so that they are among a job's inputs."""

from contextlib import suppress
from pathlib import Path

from edgekiln.errors import KilnError
from edgekiln.tasks.samples.annotations import read_boxes, read_masks
from edgekiln.tasks.samples.media import IMAGE_FIELDS, read_any, read_clips, read_images, read_questions
from edgekiln.tasks.samples.rows import unread_fields


def named_files(path: Path) -> dict[str, Path]:
    """Gives them by their place. It is empty if this is no manifest: its task will read it, or say what is wrong."""
    if not path.is_file():
        return {}
    readers = [read_boxes] if path.suffix.lower() == ".json" else [read_questions, read_clips, read_images, read_any]
    with suppress(KilnError):
        readers = [read_masks] if "mask" in unread_fields(path, IMAGE_FIELDS) else readers
    for read in readers:
        with suppress(KilnError):
            listed = [(each.line, [each.audio] if each.audio else each.files) for each in read(path, ["*"])]
            return {f"{line}{'+' * index}": file for line, files in listed for index, file in enumerate(files)}
    return {}
