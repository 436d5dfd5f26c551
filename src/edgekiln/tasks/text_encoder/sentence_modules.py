"""Rebuilds the modules that follow a sentence-transformers model's transformer, in forms that every target takes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from edgekiln.documents import read_json
from edgekiln.errors import KilnError, some
from edgekiln.tasks.text_encoder.pooling import MODES, pool, unit_length
from edgekiln.tasks.text_encoder.sentence_folder import MODULES, pooling_modes, read_modules
from edgekiln.weights.checkpoints.read import load
from edgekiln.weights.files import weight_files

Step = Callable[[Tensor], Tensor]

_STEPS = ("Dense", "Normalize", "LayerNorm", "Dropout")
_WAY_OUT = "Leave out `head` and do the rest in the app, or write a task of your own."


@dataclass(frozen=True)
class Head:
    modes: list[str]
    skips_prompt: bool
    steps: list[Step]

    def __call__(self, hidden: Tensor, mask: Tensor) -> Tensor:
        parts = [pool(hidden, mask, mode, skips_prompt=self.skips_prompt) for mode in self.modes]
        x = torch.cat(parts, -1) if parts[1:] else parts[0]
        for step in self.steps:
            x = step(x)
        return x


def read_head(folder: Path) -> Head:
    """The library pools a plain transformers folder by its mean."""
    if not (modules := read_modules(folder)):
        return Head(["mean"], False, [])
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0][1] != folder or not set(kinds[2:]) <= set(_STEPS):
        raise KilnError(
            f"{folder / MODULES}: lists {some(kinds, 9)}. edgekiln takes a Transformer in the folder itself, Pooling, "
            f"and then any of {some(_STEPS)}. {_WAY_OUT}"
        )
    pooling = read_json(modules[1][1] / "config.json")
    if unknown := set(pooling_modes(pooling)) - set(MODES.values()):
        raise KilnError(f"{modules[1][1]}: pools by {min(unknown)}, which edgekiln does not know. {_WAY_OUT}")
    steps = [_step(kind, path) for kind, path in modules[2:] if kind != "Dropout"]
    return Head(pooling_modes(pooling), not pooling.get("include_prompt", True), steps)


def _step(kind: str, folder: Path) -> Step:
    settings = read_json(folder / "config.json")
    if {settings.get(f"module_{side}_name") for side in ("input", "output")} - {None, "sentence_embedding"}:
        raise KilnError(f"{folder}: works on something other than the sentence embedding. {_WAY_OUT}")
    if kind == "Normalize":
        return unit_length
    own = {name: tensor.float().clone() for name, tensor in load(weight_files(folder)[0]).items()}
    if kind == "LayerNorm":
        return lambda x: nn.functional.layer_norm(x, x.shape[-1:], own["norm.weight"], own["norm.bias"])
    name = settings.get("activation_function", "torch.nn.Tanh")
    if not name.startswith("torch.nn.") or not hasattr(nn, name.rpartition(".")[2]):
        raise KilnError(f"{folder}: its activation {name} is not one of torch.nn, and remote code is never run.")
    activation = getattr(nn, name.rpartition(".")[2])()

    def dense(x: Tensor) -> Tensor:
        y = activation.forward(nn.functional.linear(x, own["linear.weight"], own.get("linear.bias")))
        if not settings.get("use_residual"):
            return y
        return y + (nn.functional.linear(x, own["residual.weight"]) if "residual.weight" in own else x)

    return dense
