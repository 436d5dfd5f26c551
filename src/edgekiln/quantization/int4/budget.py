"""Spends a size budget on the treatments that take the most error away for their bytes."""

from collections.abc import Mapping

from edgekiln.weights.treatments import BLOCKS, Treatment

Options = Mapping[Treatment, tuple[int, float]]  # Each has its bytes, and the KL divergence that it is expected to add.


def treatments_for(shape: tuple[int, ...]) -> list[Treatment]:
    return [treatment for treatment, block in BLOCKS.items() if shape[1] % (block or 1) == 0]


def bytes_of(shape: tuple[int, ...], treatment: Treatment) -> int:
    (rows, columns), block = shape, BLOCKS[treatment]
    return rows * (columns // 2 + 2 * columns // block) if block else rows * (columns + 4)


def smallest(options: Mapping[str, Options]) -> dict[str, Treatment]:
    return {name: min(own, key=own.__getitem__) for name, own in options.items()}


def allocate(options: Mapping[str, Options], budget: float) -> dict[str, Treatment]:
    """Greedily. The largest weight can take much of the budget in one step, so each of its treatments is tried."""
    largest = max(options, key=lambda name: min(options[name].values()))
    found = [_filled({**options, largest: {each: value}}, budget) for each, value in options[largest].items()]

    def rank(chosen: Mapping[str, Treatment]) -> tuple[float, float]:
        size, error = map(sum, zip(*(options[name][each] for name, each in chosen.items()), strict=True))
        return max(size, budget), error

    return min(found, key=rank)


def _filled(options: Mapping[str, Options], budget: float) -> dict[str, Treatment]:
    chosen = smallest(options)
    left = budget - sum(options[name][treatment][0] for name, treatment in chosen.items())
    while steps := [
        ((now_error - error) / (size - now_size), name, treatment, size - now_size)
        for name, own in options.items()
        for now_size, now_error in [own[chosen[name]]]
        for treatment, (size, error) in own.items()
        if 0 < size - now_size <= left and error < now_error
    ]:
        _, name, chosen[name], spent = max(steps)
        left -= spent
    return chosen
