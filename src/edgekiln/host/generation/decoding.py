"""Holds the decode loop and the cache that every task that generates shares."""

import copy
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host.functions import PADDING
from edgekiln.host.generation.token_rules import Rules
from edgekiln.host.runner import DYNAMIC, Arrays, Runner, Signature, TensorType
from edgekiln.host.vectors import Observed, tied_steps

STEP_INPUTS = {  # What a release's README says of them.
    "last": "1 on the last real token",
    "mask": "0 on the cache's filled slots and -10000 on the others",
    "cos": "each token's row of `cos.npy`, by its position from 0",
    "sin": "each token's row of `sin.npy`, by its position from 0",
    "position": "each token's row of `position.npy`, by its position from 0",
    "cross_keys": "the encoder's output of that name, padded with zeros to this shape",
    "cross_values": "likewise",
    "cross_mask": "0 on the positions that the encoder filled, and -10000 on the others",
    "keys": "the cache, into whose next slots each call's `new_keys` go",
    "values": "likewise, with `new_values`",
    "keys_0": "one layer's cache, which ends at the last slot: shift it left and append the call's `new_keys_0`",
    "filled": "1 on the cache's filled slots. Each input with an output `new_{name}` starts as zeros",
    "state_0_0": "a recurrent state, which each call's `new_state_0_0` replaces",
}
_ATTENDED = ("keys", "values")
Advance = Callable[[Sequence[int]], np.ndarray]  # From the tokens so far, one more each call, to the next one's scores.


@dataclass
class Decoded:
    tokens: list[int] = field(default_factory=list)  # With the end token, if one came.
    scores: list[np.ndarray] = field(default_factory=list)  # That each token was chosen from, before any ban.
    ended: bool = False
    step_seconds: list[float] = field(default_factory=list)  # The first includes reading the prompt.
    encoder_seconds: float = 0.0


def decode(
    advance: Advance,
    limit: int,
    rules: Rules,
    before: Sequence[int] = (),
    forced: Sequence[int] | None = None,
    room: int = sys.maxsize,
) -> Decoded:
    """Decodes by the rules, or along `forced`.

    `before` is what precedes the first new token, and `room` is the cache's.
    """
    return [Decoded(), *steps(advance, limit, rules, before, forced, room)][-1]


def steps(
    advance: Advance, limit: int, rules: Rules, before: Sequence[int], forced: Sequence[int] | None, room: int
) -> Iterator[Decoded]:
    """Gives the same, growing result after each token."""
    result = Decoded()
    while len(result.tokens) < (min(limit, room) if forced is None else len(forced)) and not result.ended:
        started = time.perf_counter()
        scores = advance(result.tokens)
        if not np.isfinite(scores).all():
            raise KilnError(f"Step {len(result.tokens) + 1} gives NaN or infinity. Check the input, or use fp32.")
        is_last = len(result.tokens) == limit - 1
        token = rules.best(scores, before, result.tokens, is_last) if forced is None else forced[len(result.tokens)]
        result.tokens.append(token)
        result.scores.append(scores)
        is_cut = is_last and rules.settings.forced_eos_token_id is not None
        result.ended = forced is None and token in rules.end_ids and not is_cut
        result.step_seconds.append(time.perf_counter() - started)
        yield result


def observed_steps(decoded: Decoded, places: int) -> Observed:
    """Gives a test vector's answer, which is the ids of so many new tokens. After the end token they are empty."""
    answer = [*map(str, decoded.tokens), *[""] * places][:places]
    outputs = {"first_scores": decoded.scores[0]} if decoded.scores else {}
    return Observed(outputs, answer=answer, ties=partial(tied_steps, decoded.tokens, decoded.scores, places=places))


class Cache:
    """Keys and values [layers, heads, slots, size]. Position t is in slot t, and the mask hides the empty ones."""

    takes_padding = True

    def __init__(self, kind: TensorType) -> None:
        self.slots, self.length = kind.shape[2], 0
        self.keys, self.values = np.zeros((2, *kind.shape), kind.dtype)

    @property
    def mask(self) -> np.ndarray:
        return np.where(np.arange(self.slots) < self.length, 0, PADDING)[None, None, None]

    def inputs(self) -> Arrays:
        return {"mask": self.mask, "keys": self.keys, "values": self.values}

    def take(self, outputs: Arrays, count: int) -> None:
        self.write(outputs["new_keys"], outputs["new_values"], count)

    def clear(self) -> None:
        """Hiding is not enough: a NaN from an earlier input would come through the mask."""
        self.keys[:] = self.values[:] = self.length = 0

    def reorder(self, parents: Sequence[int]) -> None:
        """Has each beam take over its parent's entries. The first axis has a layer's beams next to each other."""
        for stored in (self.keys, self.values):
            beams = stored.reshape(-1, len(parents), *stored.shape[1:])[..., : self.length, :]
            beams[:] = beams[:, parents]

    def write(self, keys: np.ndarray, values: np.ndarray, count: int) -> None:
        place = np.s_[:, :, self.length : self.length + count]
        self.keys[place], self.values[place] = keys[:, :, :count], values[:, :, :count]
        self.length += count


class RollingCache:
    """Keeps each input that has an output new_{name}. Keys and values end at the last slot; any other state is
    replaced.
    """

    def __init__(self, signature: Signature, slots: int) -> None:
        self.slots, self.length = slots, 0
        carried = {name: kind for name, kind in signature.inputs.items() if f"new_{name}" in signature.outputs}
        self._tensors = {name: np.zeros(kind.shape, kind.dtype) for name, kind in carried.items()}
        self.takes_padding = all(name.startswith(_ATTENDED) for name in carried)

    def clear(self) -> None:
        self._tensors, self.length = {name: np.zeros_like(x) for name, x in self._tensors.items()}, 0

    def inputs(self) -> Arrays:
        return self._tensors | {"filled": (np.arange(self.slots) >= self.slots - self.length)[None]}

    def take(self, outputs: Arrays, count: int) -> None:
        for name, old in self._tensors.items():
            new = outputs[f"new_{name}"]
            is_attended = name.startswith(_ATTENDED)
            self._tensors[name] = (
                np.concatenate([old[:, :, count:], new[:, :, :count]], 2) if is_attended else new.copy()
            )
        self.length += count


class KeptCache:
    """Stands for a cache that the runtime keeps and updates in place. It is only told the position."""

    takes_padding = False

    def __init__(self, slots: int) -> None:
        self.slots, self.length = slots, 0

    def clear(self) -> None:
        self.length = 0

    def inputs(self) -> Arrays:
        return {"input_pos": np.array([self.length])}

    def take(self, outputs: Arrays, count: int) -> None:
        self.length += count


class Decoder:
    """A decoder's functions, with their cache. Not for several threads at once."""

    def __init__(
        self,
        folder: Path,
        runner: Runner,
        positions: Sequence[str],
        rolling_slots: int | None = None,
        resumes: bool = True,
    ) -> None:
        signature = next(iter(runner.functions.values()))
        self._runner, self.inputs, self._resumes = runner, signature.inputs, resumes
        self.cache: Cache | RollingCache | KeptCache
        if signature.cache_length:
            self.cache, positions = KeptCache(signature.cache_length), ()
        else:
            self.cache = RollingCache(signature, rolling_slots) if rolling_slots else Cache(self.inputs["keys"])
        self.takes_ids = "input_ids" in self.inputs
        self._tokens = "input_ids" if self.takes_ids else "x"
        self._chunk = (signature.cache_length and signature.max_length) or self.cache.slots
        self._positions = {name: np.load(folder / f"{name}.npy") for name in positions}
        self._functions = dict(
            sorted((each.inputs[self._tokens].shape[1], name) for name, each in runner.functions.items())
        )
        self._context: dict[str, np.ndarray] = {}
        self._batch = self.inputs[self._tokens].shape[0]  # The beams that one call takes.
        self._beams: list[Cache] = []  # Each one's cache, if a call takes only one.

    def begin(self, **context: np.ndarray) -> None:
        """`context` is given to every step."""
        self.cache.clear()
        self._context, self._beams = context, []

    def feed(self, rows: np.ndarray, is_placed: np.ndarray | None = None) -> np.ndarray:
        """Takes embedded tokens, [count, width], or their ids if it `takes_ids`, and gives the output for the last.

        A token for which `is_placed` is false gets zeros in place of its position.
        """
        if not 0 < len(rows) <= self.cache.slots - self.cache.length:
            raise KilnError(
                f"The input has {self.cache.length + len(rows)} tokens, and the cache takes 1 to {self.cache.slots}. "
                "Shorten it, or raise `cache_length`."
            )
        if is_placed is not None and not is_placed.all():
            single = self._functions.get(1, DYNAMIC)
            return [self._step(single, 1, row[None], placed) for row, placed in zip(rows, is_placed, strict=True)][-1]
        if -1 in self._functions:
            chunks = np.split(rows, range(self._chunk, len(rows), self._chunk))
            return [self._step(DYNAMIC, len(chunk), chunk) for chunk in chunks][-1]
        while len(rows):  # More than the largest bucket goes in piece by piece.
            sizes = [size for size in self._functions if self.cache.takes_padding or size <= len(rows)]
            sizes = sizes if self._resumes or not self.cache.length else [1]
            size = next((size for size in sizes if size >= len(rows)), sizes[-1])
            output, rows = self._step(self._functions[size], size, rows[:size]), rows[size:]
        return output

    def feed_beams(self, rows: np.ndarray, parents: Sequence[int], is_placed: np.ndarray) -> np.ndarray:
        """Takes one embedded token for each beam, which continues the beam of the last call that is its parent."""
        assert isinstance(self.cache, Cache)
        function = self._functions.get(1, DYNAMIC)
        if self._batch == len(rows):
            self.cache.reorder(parents)
            return self._call(function, rows[:, None], 1, is_placed)
        self._beams, outputs = [copy.deepcopy((self._beams or [self.cache])[parent]) for parent in parents], []
        for cache, row, placed in zip(self._beams, rows, is_placed, strict=True):
            self.cache = cache
            outputs.append(self._step(function, 1, row[None], placed))
        return np.stack(outputs)

    def _step(self, function: str, size: int, rows: np.ndarray, is_placed: bool = True) -> np.ndarray:
        """A graph for several beams gets the same tokens for each."""
        tokens = rows.take(np.arange(size), 0, mode="clip")[None]  # Nothing real attends to the padding behind it.
        batch = max(self._batch, 1)
        return self._call(function, tokens.repeat(batch, 0), len(rows), np.full(batch, is_placed))[0]

    def _call(self, function: str, tokens: np.ndarray, count: int, is_placed: np.ndarray) -> np.ndarray:
        """`tokens` is [beams, size, ...], of which so many are real. It gives each beam's output for the last."""
        cache, places = self.cache, np.arange(tokens.shape[1])
        given = self._context | {self._tokens: tokens, **cache.inputs(), "last": (places == count - 1)[None, None]}
        for name, table in self._positions.items():
            own = table.take(cache.length + places, 0, mode="clip")
            given[name] = np.stack([own if placed else np.zeros_like(own) for placed in is_placed])
        outputs = self._runner.run(function, {n: given[n].astype(t.dtype, copy=False) for n, t in self.inputs.items()})
        cache.take(outputs, count)
        return outputs["logits" if "logits" in outputs else "hidden"][:, -1].astype(np.float32)
