"""Watches a language model read its calibration texts, and notes what rounding each layer must know."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from edgekiln.errors import KilnError
from edgekiln.progress import progress
from edgekiln.quantization.layers import Call, Intercept
from edgekiln.tasks.generation.language_model import LanguageModel

_PROBED = 4  # One text in so many also gets a backward pass.
_LOUDEST = 8  # No token counts for more than so many typical ones. An attention sink would outweigh all the rest.
_MOMENT_BYTES = 1e9
_TILES = (4096, 2048, 1024, 512, 256, 128)


@dataclass
class Input:
    """A tensor that linear layers read, as a query, a key and a value layer read one."""

    moments: list[Tensor]  # The blocks on the diagonal of the sum of x x^T.
    readers: list[str] = field(default_factory=list)
    rounding_kl: float = 0.0  # What rounding it to 8 bits, with one scale for a token, is expected to add.


@dataclass
class Statistics:
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Of each layer.
    inputs: dict[str, Input] = field(default_factory=dict)  # By their first reader.
    # Of each layer, by how much an error in each row raises KL: the diagonal of the Fisher information.
    importance: dict[str, Tensor] = field(default_factory=dict)


def gather(found: Statistics, task: LanguageModel, model: nn.Module, texts: Sequence[Sequence[int]]) -> None:
    probed, generator = sum(map(len, texts[::_PROBED])), torch.Generator().manual_seed(0)

    def watch(call: Call, x: Tensor) -> Tensor:
        output = call.apply(x, call.weight)
        if call.layer not in found.shapes:
            return output
        energy = None
        if call.kind == "linear":
            x = x.detach().reshape(-1, x.shape[-1])
            whole = x.square().sum(1)
            energy = whole.clamp_max(_LOUDEST * whole.median())
            if own := found.inputs.get(call.layer):
                weighted = x * (energy / whole.clamp_min(1e-30)).sqrt()[:, None]
                for moment, part in zip(own.moments, weighted.split(len(own.moments[0]), 1), strict=True):
                    moment.addmm_(part.T, part)
        if torch.is_grad_enabled():
            steps = x.flatten() if energy is None else (x.amax(1) - x.amin(1)) / 255
            output.requires_grad_().register_hook(partial(note, call, steps, energy))
        return output

    def note(call: Call, steps: Tensor, energy: Tensor | None, gradient: Tensor) -> None:
        """A lookup has its ids in place of `steps`."""
        squares = gradient.reshape(len(steps), -1).square() / (2 * probed)
        if energy is None:
            found.importance[call.layer].index_add_(0, steps, squares.sum(1))
            return
        found.importance[call.layer] += energy @ squares
        own = next(each for each in found.inputs.values() if call.layer in each.readers)
        own.rounding_kl += float(steps.square() @ squares @ call.weight.norm(dim=1).square()) / 12

    for index, ids in enumerate(progress(texts, "Reading the calibration texts")):
        with torch.set_grad_enabled(index % _PROBED == 0), Intercept(model, watch):
            logits = task.logits(model, ids[:1], ids[1:])
        if not logits.isfinite().all():
            raise KilnError("The model gives NaN or infinity on a calibration text. Check its weights.")
        if logits.requires_grad:  # With targets that the model draws itself, squared gradients estimate KL's curvature.
            drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
            nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()


@torch.no_grad()
def layers_of(task: LanguageModel, model: Any) -> Statistics:
    """Gives empty statistics for the linear layers and the table of tokens.

    A table of positions is mostly the host's.
    """
    table = {id(band) for band in model.get_input_embeddings().parameters()}
    found, firsts, readers = Statistics(), WeakIdKeyDictionary(), dict[str, list[str]]()

    def watch(call: Call, x: Tensor) -> Tensor:
        if call.layer not in found.shapes and (call.kind == "linear" or id(call.weight) in table):
            found.shapes[call.layer] = tuple(call.weight.shape)
            found.importance[call.layer] = torch.zeros(len(call.weight))
            if call.kind == "linear":
                readers.setdefault(firsts.setdefault(x, call.layer), []).append(call.layer)
        return call.apply(x, call.weight)

    with Intercept(model, watch):
        task.logits(model, [0], [0])
    widths = {first: found.shapes[first][1] for first in readers}
    # A large model keeps only the correlations among near channels, which spares both memory and time.
    fitting = (tile for tile in _TILES if 4 * sum(n * min(n, tile) for n in widths.values()) <= _MOMENT_BYTES)
    tile = next(fitting, _TILES[-1])
    for first, width in widths.items():
        sizes = [min(tile, width - start) for start in range(0, width, tile)]
        found.inputs[first] = Input([torch.zeros(size, size) for size in sizes], readers[first])
    return found
