"""The one decode loop and the one cache, for every task that generates."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edgekiln.config.generation import Ban
from edgekiln.errors import KilnError
from edgekiln.host.encoder import PADDING
from edgekiln.host.runner import DYNAMIC, Runner, TensorType

Advance = Callable[[Sequence[int]], np.ndarray]  # From the tokens so far, one more each call, to the next one's scores.


@dataclass
class Decoded:
    tokens: list[int] = field(default_factory=list)  # With the end token, if one came.
    scores: list[np.ndarray] = field(default_factory=list)  # That each token was chosen from, before any ban.
    ended: bool = False
    step_seconds: list[float] = field(default_factory=list)  # The first includes reading the prompt.
    encoder_seconds: float = 0.0


@dataclass(frozen=True)
class Rules:
    end_ids: Collection[int] = ()
    bans: Sequence[Ban] = ()

    def best(self, scores: np.ndarray, history: Sequence[int]) -> int:
        allowed = scores.astype(np.float32)
        for ban in self.bans:
            recent = history[len(history) - len(ban.after) :]
            if len(history) >= len(ban.after) and all(t in ids for t, ids in zip(recent, ban.after, strict=True)):
                allowed[ban.forbid] = -np.inf
        return int(allowed.argmax())


def decode(
    advance: Advance, limit: int, rules: Rules, before: Sequence[int] = (), forced: Sequence[int] | None = None
) -> Decoded:
    """Greedy, or along `forced`. `before` is what bans see in front of the first token."""
    result = Decoded()
    while len(result.tokens) < (limit if forced is None else len(forced)) and not result.ended:
        started = time.perf_counter()
        scores = advance(result.tokens)
        if not np.isfinite(scores).all():
            raise KilnError(f"Step {len(result.tokens) + 1} gives NaN or infinity. Check the input, or use fp32.")
        token = (
            rules.best(scores, [*before[-2:], *result.tokens[-2:]]) if forced is None else forced[len(result.tokens)]
        )
        result.tokens.append(token)
        result.scores.append(scores)
        result.ended = forced is None and token in rules.end_ids
        result.step_seconds.append(time.perf_counter() - started)
    return result


class Cache:
    """Keys and values [layers, heads, slots, size]. Position t is in slot t, and the mask hides the empty ones."""

    def __init__(self, kind: TensorType) -> None:
        self.slots, self.length = kind.shape[2], 0
        self.keys, self.values = np.zeros((2, *kind.shape), kind.dtype)

    @property
    def mask(self) -> np.ndarray:
        return np.where(np.arange(self.slots) < self.length, 0, PADDING)[None, None, None]

    def clear(self) -> None:
        """Hiding is not enough: a NaN from an earlier input would come through the mask."""
        self.keys[:] = self.values[:] = self.length = 0

    def write(self, keys: np.ndarray, values: np.ndarray, count: int) -> None:
        place = np.s_[:, :, self.length : self.length + count]
        self.keys[place], self.values[place] = keys[:, :, :count], values[:, :, :count]
        self.length += count


class Decoder:
    """A decoder's functions, with their cache. Not for several threads at once."""

    def __init__(self, folder: Path, runner: Runner, positions: Sequence[str]) -> None:
        self._runner, self.inputs = runner, next(iter(runner.functions.values())).inputs
        self.cache = Cache(self.inputs["keys"])
        self._positions = {name: np.load(folder / f"{name}.npy") for name in positions}
        self._functions = dict(sorted((each.inputs["x"].shape[1], name) for name, each in runner.functions.items()))
        self._context: dict[str, np.ndarray] = {}

    def begin(self, **context: np.ndarray) -> None:
        """`context` is given to every step."""
        self.cache.clear()
        self._context = context

    def feed(self, rows: np.ndarray) -> np.ndarray:
        """Takes embedded tokens, [count, width], and gives the output for the last."""
        if not 0 < len(rows) <= self.cache.slots - self.cache.length:
            raise KilnError(
                f"The input has {self.cache.length + len(rows)} tokens, and the cache takes 1 to {self.cache.slots}. "
                "Shorten it, or raise `cache_length`."
            )
        if -1 in self._functions:
            return self._step(DYNAMIC, len(rows), rows)
        while len(rows):  # More than the largest bucket goes in piece by piece.
            size = next((size for size in self._functions if size >= len(rows)), max(self._functions))
            output, rows = self._step(self._functions[size], size, rows[:size]), rows[size:]
        return output

    def _step(self, function: str, size: int, rows: np.ndarray) -> np.ndarray:
        cache, places = self.cache, np.arange(size)
        given = self._context | {
            "x": rows.take(places, 0, mode="clip")[None],  # Nothing real attends to the padding, which comes after it.
            "mask": cache.mask,
            "keys": cache.keys,
            "values": cache.values,
            "last": (places == len(rows) - 1)[None, None],
            **{
                name: table.take(cache.length + places, 0, mode="clip")[None] for name, table in self._positions.items()
            },
        }
        outputs = self._runner.run(function, {n: given[n].astype(t.dtype, copy=False) for n, t in self.inputs.items()})
        cache.write(outputs["new_keys"], outputs["new_values"], len(rows))
        return outputs["logits" if "logits" in outputs else "hidden"][0, -1].astype(np.float32)
