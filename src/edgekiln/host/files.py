"""Names the files that several hosts read beside their artifact, and defines the base of every host.json."""

from typing import Literal

from edgekiln.documents import Document

HOST_FILE = "host.json"
TOKENIZER = "tokenizer.json"
EMBEDDINGS = "embeddings.npy"
TOKENS = "tokens.txt"
CHAT_TEMPLATE = "chat_template.jinja"
OWN_HOST = "own_host.py"

Scoring = Literal["softmax", "sigmoid", "none"]  # What turns a classifier's logits into its scores.


class AnyHostFile(Document):
    """Formats 1 to 5 lack some of today's fields, whose defaults say what such a file meant. That is all it takes to
    read one, so a new field needs a default that keeps the behaviour of older releases.
    """

    FORMAT = 6

    host: str  # A key of a task entry's `hosts`.
    own_class: str | None = None  # The class in OWN_HOST that takes that host's place.


class ImageFile(AnyHostFile):
    """Says how a picture becomes the input: it is resized, and its centre is cut out or it is laid on a canvas."""

    resize: int | tuple[int, int]  # The shorter side, or height and width.
    # If set, the longer side is at most this, and the picture lies in the top left corner of a black canvas.
    longest: int | None = None
    resample: int  # One of Pillow's filters, or 6 for torch's bilinear one, which neither widens nor rounds.
    size: tuple[int, int]  # Of the input.
    rounds_crop: bool  # An odd margin is halved to the nearest even number, and not rounded down.
    output: str
    labels: list[str] | None = None
    is_regression: bool = False
