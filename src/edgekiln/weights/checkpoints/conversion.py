"""Lets transformers convert a checkpoint that it would split, fuse or complete on loading, such as one with experts."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from edgekiln.errors import KilnError, first_line
from edgekiln.weights.layout import Match, StockClass, unwrapped
from edgekiln.weights.modules import optional_tensors, state, ties


def convert(
    tensors: Mapping[str, torch.Tensor],
    match: Match,
    stock: StockClass,
    origin: Path,
    output: Path,
    *,
    is_published: bool,
) -> None:
    """`match` is the nearest that the names come without converting, which shows any prefix of the trainer's."""
    pairs = ((unwrapped(saved), name) for name, saved in match.found.items())
    prefix = next((saved.removesuffix(name) for saved, name in pairs if saved.endswith(name)), "")
    given = {unwrapped(name).removeprefix(prefix): tensor for name, tensor in tensors.items()}
    model, report = _load(given, stock, origin)
    # transformers makes up optional tensors without a word. Their defaults are part of a published model, unless they
    # are random. A checkpoint gets none, as it may have been trained with the source's values.
    made_up = optional_tensors(model).intersection(match.missing)
    if is_published and made_up:
        first, second = state(model), state(_load(given, stock, origin)[0])
        made_up = {name for name in made_up if not torch.equal(first[name], second[name])}
    # Tables of sines are not saved, and transformers has computed them.
    absent = {*report["missing_keys"], *made_up, *ties(state(model))} - set(model._keys_to_ignore_on_save or ())
    loaded = {name: tensor.contiguous().clone() for name, tensor in model.state_dict().items() if name not in absent}
    save_file(loaded | {name: given.get(name, torch.zeros(0)).clone() for name in report["unexpected_keys"]}, output)


def _load(tensors: Mapping[str, torch.Tensor], stock: StockClass, origin: Path) -> tuple[Any, dict[str, Any]]:
    """Gives the model, and transformers' report of the tensors that it missed or did not expect."""
    # By name, so that only the few checkpoints that need it wait for the import. The layout records its version.
    kind = getattr(import_module("transformers"), stock.name)
    try:
        return kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(stock.config),
            state_dict=dict(tensors),
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,
        )
    except (RuntimeError, ValueError) as error:
        raise KilnError(
            f"{origin}: transformers cannot load it as a {stock.name} ({first_line(error)}). "
            "Check that `source` names the model that was trained."
        ) from error
