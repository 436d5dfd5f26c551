"""Reads and checks tokens.txt, which has a token and its id on each line. sherpa-onnx dies on a bad one."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from edgekiln.errors import KilnError, some

BLANKS = ("<blk>", "<eps>", "<blank>")  # In the order in which sherpa-onnx looks for them.
_UNSPOKEN = ("SIL", "</s>")  # It leaves these out of the text.
_SPACE = "▁"


def read_tokens(path: Path) -> list[str]:
    """Reads the tokens, by id. A line with nothing but spaces before its id is the space token."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise KilnError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error
    tokens: dict[int, str] = {}
    for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
        found = re.fullmatch(r"[ \t]*([^ \t]*)[ \t]+([0-9]{1,9})[ \t]*", line)
        if not found:
            raise KilnError(f"{path}, line {number}: is not a token and its id. Write it like `a 3`.")
        token, index = found[1] or " ", int(found[2])
        if index in tokens:
            raise KilnError(f"{path}, line {number}: id {index} is also that of '{tokens[index]}'. Use each id once.")
        tokens[index] = token
    if missing := [str(index) for index in range(len(tokens)) if index not in tokens]:
        raise KilnError(f"{path}: has no token with id {some(missing)}. Number the tokens from 0, without gaps.")
    ordered = [tokens[index] for index in range(len(tokens))]
    if twice := [token for token, same in groupby(sorted(ordered)) if len(list(same)) > 1]:
        raise KilnError(f"{path}: has '{twice[0]}' under two ids. List each token once.")
    if set(BLANKS).isdisjoint(ordered):
        raise KilnError(f"{path}: has no blank token. Name the CTC blank {some(BLANKS)}, one of the three.")
    return ordered


def write_tokens(path: Path, tokens: Sequence[str]) -> None:
    path.write_text("".join(f"{token} {index}\n" for index, token in enumerate(tokens)), "utf-8", newline="\n")


def copy_tokens(source: Path, destination: Path) -> None:
    """Checks the user's file, and writes it in the one spelling that sherpa-onnx is sure to read."""
    write_tokens(destination, read_tokens(source))


def check_count(path: Path | str, tokens: Sequence[str], outputs: int) -> None:
    """A lexicon's disambiguation symbols, #0 and on, may follow the model's own tokens."""
    if len(tokens) < outputs or not all(re.fullmatch(r"#\d+", token) for token in tokens[outputs:]):
        raise KilnError(f"{path}: has {len(tokens)} tokens, but the model scores {outputs}. Use the model's own file.")


def greedy_text(best: Iterable[int], tokens: Sequence[str]) -> str:
    """Decodes each frame's best id: repeats merged, blanks dropped, and pieces joined as sherpa-onnx joins them."""
    blank = next(token for token in BLANKS if token in tokens)
    kept = (tokens[index] for index, _ in groupby(best) if tokens[index] not in (blank, *_UNSPOKEN))
    return tidy(b"".join(map(_bytes, kept)).decode(errors="ignore"))


def tidy(text: str) -> str:
    return " ".join(text.split())


def _bytes(token: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):  # A byte of a character that has no token of its own.
        return bytes.fromhex(token[3:5])
    return (f" {token[1:]}" if token.startswith(_SPACE) else token).encode()
