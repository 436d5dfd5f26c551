"""Lets sentence-transformers run a transformer that is already loaded. It has no public way to be given one."""

from pathlib import Path
from typing import Any
from unittest import mock


def around(transformer: Any, folder: Path) -> Any:
    """The library reads all else from the folder itself, which need not hold the transformer's weights."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    with mock.patch.object(Transformer, "_load_model", return_value=transformer):
        return SentenceTransformer(str(folder), device="cpu", local_files_only=True, trust_remote_code=False).eval()
