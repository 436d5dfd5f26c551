"""Which host serves which task."""

from pathlib import Path
from typing import Any

from edgekiln.host.codes import CodeHost
from edgekiln.host.encoder import EncoderHost
from edgekiln.host.files import HOST_FILE, AnyHostFile
from edgekiln.host.generator import CausalHost, MemoryHost, Seq2SeqHost
from edgekiln.host.runner import Runner
from edgekiln.host.speech import SpeechHost

HOSTS: dict[str, Any] = {
    "text-encoder": EncoderHost,
    "ctc": SpeechHost,
    "seq2seq-encoder": MemoryHost,
    "seq2seq": Seq2SeqHost,
    "causal-lm": CausalHost,
    "code-predictor": CodeHost,
}


def open_host(folder: Path, runner: Runner, *, truncate: bool, **partners: Any) -> Any:
    """`partners` are what some hosts work with: an `encoder`'s host, or a `server`."""
    return HOSTS[AnyHostFile.load(folder / HOST_FILE).host](folder, runner, truncate=truncate, **partners)
