"""Spends cost where it takes the most error away. Every recipe orders or fills its choices with this.

An option is one way to hold a layer or a tensor. Its cost is in bytes or in time, and its error is a predicted one.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

Choice = TypeVar("Choice", bound=str | int)


class Option(NamedTuple):
    cost: float
    error: float


def upgrades(options: Mapping[Choice, Option], now: Choice) -> Iterator[tuple[float, Choice]]:
    """Yields ever dearer options, each with its change in error for a unit of cost, which is negative for a gain.

    They lie on the convex hull of error against cost, so each is less rewarding than the one before.
    """
    while dearer := [choice for choice in options if options[choice].cost > options[now].cost]:
        slope, now = min((_slope(options[now], options[choice]), choice) for choice in dearer)
        yield slope, now


def allocate(options: Mapping[str, Mapping[Choice, Option]], budget: float) -> dict[str, Choice]:
    """Chooses an option for each name, greedily, so that their costs stay within the budget where they can.

    The largest item can take much of the budget in one step, so each of its options is tried.
    """
    largest = max(options, key=lambda name: min(options[name].values()))
    found = [_filled({**options, largest: {each: option}}, budget) for each, option in options[largest].items()]

    def rank(chosen: Mapping[str, Choice]) -> tuple[float, float]:
        taken = [options[name][choice] for name, choice in chosen.items()]
        return max(sum(option.cost for option in taken), budget), sum(option.error for option in taken)

    return min(found, key=rank)


def _filled(options: Mapping[str, Mapping[Choice, Option]], budget: float) -> dict[str, Choice]:
    chosen = {name: min(own, key=own.__getitem__) for name, own in options.items()}
    left = budget - sum(options[name][choice].cost for name, choice in chosen.items())

    def affordable(name: str) -> Iterator[tuple[float, str, Choice]]:
        now = options[name][chosen[name]]
        for choice, option in options[name].items():
            if 0 < option.cost - now.cost <= left and option.error < now.error:
                yield -_slope(now, option), name, choice

    while steps := [step for name in options for step in affordable(name)]:
        _, name, choice = max(steps)
        left -= options[name][choice].cost - options[name][chosen[name]].cost
        chosen[name] = choice
    return chosen


def _slope(now: Option, then: Option) -> float:
    return (then.error - now.error) / (then.cost - now.cost)
