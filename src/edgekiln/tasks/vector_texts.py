"""Makes up the texts of a release's test vectors, and those that show how a tokenizer frames a text."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import cycle, groupby, islice

from tokenizers import Tokenizer

from edgekiln.tasks.own_inputs import AWKWARD_TEXTS, PHRASES

_WORDS = 12  # Of the vocabulary.


def short_texts(tokenizer: Tokenizer) -> dict[str, str]:
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    own = {"plain": " ".join(PHRASES[:2]), "from the vocabulary": _of_vocabulary(tokenizer)}
    return own | AWKWARD_TEXTS | {"special tokens": f"a {' '.join(special[:3])}b"}


def limit_texts(tokenizer: Tokenizer, count: Callable[[str], int], limit: int) -> dict[str, str]:
    """`count` gives the number of ids that a text becomes."""
    words = list(islice(cycle(f"{_of_vocabulary(tokenizer)} {' '.join(PHRASES)}".split()), limit + 8))
    fitting = bisect_right(range(len(words) + 1), limit, key=lambda kept: count(" ".join(words[:kept]))) - 1
    full = " ".join(words[: max(fitting, 0)])
    while count(full) < count(f"{full} a") <= limit:
        full += " a"
    return {"at the limit": full, "over the limit": " ".join(words[: fitting + 8])}


def frames_of(tokenizer: Tokenizer, *, pairs: bool) -> list[list[tuple[int, int]]]:
    """Finds how special tokens are put around one text and two, as a text encoder's host.json has that."""
    text, frames = " ".join(short_texts(tokenizer)[name] for name in ("plain", "from the vocabulary")), []
    for pair in (None, text)[: 1 + pairs]:
        framed, pieces = tokenizer.encode(text, pair), list[tuple[int, int]]()
        tokens = zip(framed.sequence_ids, framed.ids, framed.type_ids, strict=True)
        for which, run in groupby(tokens, key=lambda token: token[0]):
            own = [(token, kind) for _, token, kind in run]
            pieces += own if which is None else [(-1 - which, own[0][1])]
        frames.append(pieces)
    return frames


def _of_vocabulary(tokenizer: Tokenizer) -> str:
    """Has tokens from all over it, so that a tokenizer with other ids is found whatever its language is."""
    size = tokenizer.get_vocab_size()
    pieces = (tokenizer.decode([size * (2 * step + 1) // (2 * _WORDS)]) for step in range(_WORDS))
    return " ".join(" ".join(pieces).split())
