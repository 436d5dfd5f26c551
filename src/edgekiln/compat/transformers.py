"""Works around transformers' slow imports, and its need for torchvision."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from edgekiln.compat.imports import hidden

_MODULES = ("modeling_layers", "masking_utils", "models.auto.modeling_auto", "models.auto.tokenization_auto")
# They come with ExecuTorch and with timm. transformers imports them if it finds them, which takes seconds.
_UNUSED = ("scipy", "torchao", "torchvision")


def import_models() -> None:
    """This is for job processes only, as transformers then takes those packages to be absent."""
    with hidden([name for name in _UNUSED if name not in sys.modules]):
        for name in _MODULES:
            import_module(f"transformers.{name}")
    # It would now take timm to be absent too, which many detectors have their backbone from.
    found = import_module("transformers.utils.import_utils")
    with mock.patch.object(found, "is_torchvision_available", lambda: find_spec("torchvision") is not None):
        found.is_timm_available.cache_clear()
        found.is_timm_available()


def always_masking() -> AbstractContextManager[object]:
    """Keeps transformers from looking whether a mask hides anything, which a graph cannot do."""
    return mock.patch("transformers.masking_utils.is_tracing", lambda *_: True)


def image_processor(folder: Path, settings: Mapping[str, Any]) -> Any:
    """Loads the processor that uses Pillow, so that every machine gets the same pixels.

    The top-level name would ask for torchvision.
    """
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False, **settings)
    if unknown := settings.keys() - {*vars(processor), *processor.valid_kwargs.__annotations__}:
        raise ValueError(f"it has no setting {min(unknown)}")
    return processor


def image_text_processor(folder: Path, settings: Mapping[str, Any]) -> Any:
    """Gives the folder's processor without its video part, which cannot be made without torchvision.

    Images go through Pillow even where torchvision is installed, so that every machine gets the same pixels.
    """
    import transformers

    found, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    images, _ = transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    name = found.get("processor_class") or images["processor_class"]
    kind = getattr(transformers, name, None)
    if kind is None:
        raise ValueError(f"transformers has no {name}")
    wanted = [attribute for attribute in kind.get_attributes() if attribute != "video_processor"]
    without = type(name, (kind,), {"get_attributes": classmethod(lambda cls: wanted), "__module__": kind.__module__})
    processor = without.from_pretrained(folder, backend="pil", trust_remote_code=False, **settings)  # type: ignore[attr-defined]
    known = {*vars(processor), *processor.image_processor.valid_kwargs.__annotations__}
    if unknown := settings.keys() - known:
        raise ValueError(f"it has no setting {min(unknown)}")
    return processor
