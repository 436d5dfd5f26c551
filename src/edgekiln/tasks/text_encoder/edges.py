"""Makes up a text encoder's edge trials: the lengths at which padding, a bucket or an export is likely to be wrong."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch import nn

from edgekiln.tasks.samples import Sample
from edgekiln.tasks.task import Trial

_TYPICAL_LENGTH = 128  # Of the golden call of a dynamic artifact, which is also the one that is timed.
_READ_CHARACTERS = 5000  # Of each sample.

Row = dict[str, list[int]]  # One text's `input_ids`, and its further inputs with a number for each token.


class Edges:
    """Its tokens come from the samples."""

    def __init__(
        self,
        samples: Sequence[Sample],
        tokenizer: Any,
        token_inputs: Sequence[str],
        reference: Callable[[Row, nn.Module], np.ndarray],
    ) -> None:
        text = " ".join(sample.text[:_READ_CHARACTERS] for sample in samples[:200])
        tokens = tokenizer(text, return_special_tokens_mask=True, verbose=False)
        self._ids, self._token_inputs, self._reference = tokens["input_ids"], token_inputs, reference
        special = tokens["special_tokens_mask"]
        self._start, self._end = special.index(0), len(special) - special[::-1].index(0)

    def padded(self, lengths: Sequence[int]) -> Iterator[Trial]:
        """Tries each function with one token, just above the bucket below, one short of full, and full."""
        for below, length in zip([0, *lengths], lengths, strict=False):
            for count in sorted({1, below + 1, max(length - 1, 1), length}):
                # Real tokens as padding: a mask that leaks then shows.
                junk = list(islice(cycle(reversed(self._ids)), length - count))
                arguments = {"length": length if count <= below else None, "padding": junk}
                yield self._trial(f"{count} tokens", f"L{length}", count, count == max(length - 1, 1), arguments)

    def unpadded(self, lengths: Sequence[int], *, per_token: bool) -> Iterator[Trial]:
        """Lengths that an export may have taken for special, and a batch of unequal rows."""
        typical = min(_TYPICAL_LENGTH, lengths[-1])
        for count in sorted({1, min(2, typical), typical}):
            function = f"L{next(length for length in lengths if length >= count)}"
            yield self._trial(f"{count} tokens, unpadded", function, count, count == typical, {})
        joined: Any = np.concatenate if per_token else np.stack
        rows = [self.row(max(min(lengths[0], 40) // share, 1)) for share in (2, 1, 3)]
        yield Trial(
            "a batch of 3",
            f"L{lengths[0]}",
            lambda model: joined([self._reference(row, model) for row in rows]),
            lambda host: joined(host.encode_rows([row["input_ids"] for row in rows], rows)),
            edge=True,
        )

    def _trial(self, name: str, function: str, count: int, golden: bool, arguments: dict[str, Any]) -> Trial:
        row = self.row(count)

        def run(host: Any) -> np.ndarray:
            return host.encode_ids(row["input_ids"], token_inputs=row, **arguments)

        return Trial(name, function, partial(self._reference, row), run, True, golden, identity=str(row))

    def row(self, count: int) -> Row:
        before, after = self._ids[: self._start], self._ids[self._end :]
        body = list(islice(cycle(self._ids[self._start : self._end]), max(count - len(before) - len(after), 0)))
        second_half = [int(index >= count // 2) for index in range(count)]
        return {"input_ids": (before + body + after)[:count]} | dict.fromkeys(self._token_inputs, second_half)
