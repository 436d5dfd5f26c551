"""Works out what an output's error is measured against, from the model's own outputs on the samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Entries of LARGE or more stand apart if all the others are _GAP times smaller, as masked logits do.
LARGE, _GAP = 50.0, 10.0
_FEW_VALUES = 16  # So few can all be near zero by chance, which says nothing of the output's scale.
_FEWEST_ROWS = 3  # Fewer do not show how an output varies.
_FAINTEST = 1e-3  # Of the typical entry. A smaller column, such as an unlikely event's probability, counts as this.
_OFFSET = 4.0  # An output counts as at most so many times as large as its variation. The rest is an offset.


@dataclass(frozen=True)
class Yardstick:
    """Describes one output over the samples. The default knows nothing, so an output is held to its own size."""

    constants: np.ndarray | None = None  # The entries that no input changes, and NaN elsewhere.
    typical: float = 0.0  # The root mean square of an entry, in a sample that is large but no outlier.
    label_spread: float = 0.0  # The typical standard deviation within a row.
    mean: np.ndarray | None = None  # This and the next have a value for each column.
    deviation: np.ndarray | None = None

    @classmethod
    def of(cls, samples: Sequence[np.ndarray], edges: Sequence[np.ndarray] = ()) -> "Yardstick":
        """Made-up `edges` only help to show which entries are constant."""
        constants = _constant_entries([*samples, *edges])
        tables = [_unmasked(each) for each in samples if each.size and each.dtype.kind == "f"]
        if not any(table.count() for table in tables):
            return cls(constants)
        label_spread = float(np.ma.concatenate([table.std(1) for table in tables]).mean())
        is_one_width = len({table.shape[1] for table in tables}) == 1
        whole = np.ma.concatenate([table if is_one_width else table.reshape(-1, 1) for table in tables])
        mean, deviation = (each.filled(0) for each in (whole.mean(0, np.float64), whole.std(0, np.float64)))
        sizes = [np.sqrt(np.square(table, dtype=np.float64).mean()) for table in tables if table.count()]
        typical = float(np.quantile(sizes, 0.75, method="lower")) or float(np.mean(sizes))
        if len(whole) < _FEWEST_ROWS:
            return cls(constants, typical, label_spread)
        return cls(constants, typical, label_spread, mean, deviation)

    def size(self, values: np.ndarray) -> float:
        """Gives the norm of these values or, where that could be small by chance, of as many typical ones."""
        own = float(np.linalg.norm(values))
        return max(own, self.typical * values.size**0.5) if values.size <= _FEW_VALUES or not own else own

    def signal(self, rows: np.ndarray, chosen: np.ndarray) -> float:
        """Says how large the `chosen` entries count as, going by their variation.

        It is infinite where none is known.
        """
        if self.mean is None or self.deviation is None or self.mean.size not in (1, rows.shape[1]):
            return np.inf
        usual = np.linalg.norm(np.broadcast_to(self.deviation, rows.shape)[chosen])
        own = np.linalg.norm((rows - self.mean)[chosen])
        return _OFFSET * float(max(usual, own)) if usual else np.inf

    def column_sizes(self, rows: np.ndarray) -> np.ndarray | float:
        """Each of a few values may have its own unit, so a large one must not hide the loss of a small one."""
        if self.mean is None or self.deviation is None or rows.size > _FEW_VALUES or self.mean.size != rows.shape[1]:
            return np.inf
        usual = np.maximum(np.hypot(self.mean, self.deviation), _FAINTEST * self.typical)
        return _OFFSET * np.maximum(usual, np.abs(rows)) if usual.all() else np.inf


def as_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[-1:] or [1])


def outsized(values: np.ndarray) -> np.ndarray:
    """Marks the entries that are so much larger than the rest that they would hide any error in those."""
    sizes = np.abs(values)
    if not sizes.max() >= LARGE:
        return np.zeros(sizes.shape, bool)
    small = sizes < LARGE / _GAP
    levels = np.unique(np.append(sizes[~small], sizes[small].max(initial=0)))
    gaps = (levels[1:] >= LARGE) & (levels[1:] >= _GAP * levels[:-1]) & ((levels[:-1] > 0) | (levels[1:] == np.inf))
    return sizes >= levels[1:][gaps].min(initial=np.inf)


def _unmasked(array: np.ndarray) -> np.ma.MaskedArray:
    """A few hundred rows are enough, and a language model's are long."""
    rows = as_rows(array)
    rows = rows[:: 1 + rows.size // 2**18]
    is_left_out = ~np.isfinite(rows) | (outsized(rows) & (rows < 0))
    return np.ma.masked_array(np.where(is_left_out, 0, rows), is_left_out)


def _constant_entries(references: Sequence[np.ndarray]) -> np.ndarray | None:
    """Marks the entries that no sample changes. Where the outputs' shapes differ, it goes by column."""
    if len(references) < 2 or any(each.shape[-1:] != references[0].shape[-1:] or not each.size for each in references):
        return None
    is_one_shape = all(each.shape == references[0].shape for each in references)
    rows = np.stack(references) if is_one_shape else np.concatenate([as_rows(each) for each in references])
    same = (rows == rows[0]).all(0)
    return np.where(same, rows[0], np.nan) if same.any() else None
