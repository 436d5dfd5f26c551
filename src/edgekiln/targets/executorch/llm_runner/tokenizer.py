"""Tokenizes and decodes with the class that ExecuTorch's LLM runner uses, on the file that ships."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pytorch_tokenizers import CppHFTokenizer

from edgekiln.errors import KilnError, first_line
from edgekiln.host.files import TOKENIZER


class LlmTokenizer:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = CppHFTokenizer()
        try:
            self._tokenizer.load(str(folder / TOKENIZER))
        except RuntimeError as error:
            raise KilnError(f"the runtime cannot load the tokenizer ({first_line(error)})") from error

    def prompt(self, text: str, messages: Sequence[Mapping[str, str]] | None) -> list[int]:
        return self._tokenizer.encode(text, 0, 0)

    def text_of(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._piece, tokens)).decode(errors="replace")

    def _piece(self, token: int) -> bytes:
        try:
            return self._tokenizer.decode(token).encode()
        except UnicodeDecodeError as error:  # The binding cannot give a part of a character, but its error has it.
            return error.object
