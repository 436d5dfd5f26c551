"""Says which host serves which task, and opens it."""

import runpy
from pathlib import Path
from typing import Any

from edgekiln.errors import KilnError
from edgekiln.extras import naming_extras
from edgekiln.host.codes import CodeHost
from edgekiln.host.encoder import EncoderHost
from edgekiln.host.files import HOST_FILE, OWN_HOST, AnyHostFile
from edgekiln.host.generator import CausalHost, MemoryHost, Seq2SeqHost
from edgekiln.host.mel import MelHost
from edgekiln.host.questions import QuestionHost
from edgekiln.host.runner import Runner
from edgekiln.host.sentences import SentenceHost
from edgekiln.host.speech import SpeechHost
from edgekiln.host.tensors import TensorHost
from edgekiln.host.vision import VisionHost
from edgekiln.host.whisper import WhisperHost


def _choice_host(*arguments: Any, **options: Any) -> Any:
    from edgekiln.host.choice import ChoiceHost  # It needs Pillow, which other releases do without.

    return ChoiceHost(*arguments, **options)


def _image_host(*arguments: Any, **options: Any) -> Any:
    from edgekiln.host.pixels import ImageHost  # Likewise.

    return ImageHost(*arguments, **options)


HOSTS: dict[str, Any] = {
    "text-encoder": EncoderHost,
    "sentence-embedding": SentenceHost,
    "question-answering": QuestionHost,
    "image": _image_host,
    "whisper-encoder": MelHost,
    "whisper": WhisperHost,
    "ctc": SpeechHost,
    "seq2seq-encoder": MemoryHost,
    "seq2seq": Seq2SeqHost,
    "causal-lm": CausalHost,
    "code-predictor": CodeHost,
    "vision": VisionHost,
    "image-choice": _choice_host,
    "tensors": TensorHost,
}


def open_host(folder: Path, runner: Runner, *, truncate: bool, trust_code: bool = False, **partners: Any) -> Any:
    """`partners` are what some hosts work with: an `encoder`'s host, or a `server`."""
    settings = AnyHostFile.load(folder / HOST_FILE)
    if settings.own_class and not trust_code:
        raise KilnError(
            f"{folder / OWN_HOST}: this release runs Python code of its own. If you trust it, pass trust_code=True, "
            "or --trust-code."
        )
    with naming_extras():
        kind = (
            runpy.run_path(str(folder / OWN_HOST))[settings.own_class] if settings.own_class else HOSTS[settings.host]
        )
        return kind(folder, runner, truncate=truncate, **partners)
