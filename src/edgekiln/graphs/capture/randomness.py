"""Refuses random operators, and names the line of the model's code that calls them."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from edgekiln.errors import KilnError
from edgekiln.graphs.refusals import calling_line

# These draw only with a probability above 0, and then only in training.
_SWITCHES = ("p", "dropout", "dropout_p", "train", "training")


def is_random(op: Any, args: Any, kwargs: Any) -> bool:
    """A draw from a generator that the model passes may be seeded, and is left for repeated runs to show."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or kwargs.get("generator") is not None:
        return False
    given = {each.name: each.default_value for each in op._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    is_switched = "dropout" in op.__name__ or not given.keys().isdisjoint(_SWITCHES[1:])
    return not is_switched or all(given[name] for name in _SWITCHES if name in given)


def random_error(model: str, op: Any, line: str) -> KilnError:
    return KilnError(
        f"{line}: {model} is random in eval mode ({op.__name__.partition('.')[0]}), and an artifact cannot be. "
        "Do that only `if self.training`, or make the noise an input."
    )


class RandomnessRefused(TorchDispatchMode):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_random(func, args, kwargs or {}):
            raise random_error(self._model, func, calling_line())
        return func(*args, **(kwargs or {}))
