"""The files that a host reads beside its artifact."""

from typing import Literal

from edgekiln.documents import Document

HOST_FILE = "host.json"
TOKENIZER = "tokenizer.json"
EMBEDDINGS = "embeddings.npy"


class HostFile(Document):
    host: str
    output: str
    per_token: bool  # Whether the output has a row for each position.
    pad_id: int
    labels: list[str] | None
    truncation_side: Literal["left", "right"]
