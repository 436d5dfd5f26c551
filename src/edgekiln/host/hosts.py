"""Which host serves which task."""

from pathlib import Path
from typing import Any

from edgekiln.host.encoder import EncoderHost
from edgekiln.host.files import HOST_FILE, AnyHostFile
from edgekiln.host.runner import Runner
from edgekiln.host.speech import SpeechHost

HOSTS = {"text-encoder": EncoderHost, "ctc": SpeechHost}


def open_host(folder: Path, runner: Runner, *, truncate: bool) -> Any:
    return HOSTS[AnyHostFile.load(folder / HOST_FILE).host](folder, runner, truncate=truncate)
