"""Which host serves which task."""

from pathlib import Path

from edgekiln.host.encoder import EncoderHost
from edgekiln.host.files import HOST_FILE, HostFile
from edgekiln.host.runner import Runner

HOSTS = {"text-encoder": EncoderHost}


def open_host(folder: Path, runner: Runner, *, truncate: bool) -> EncoderHost:
    return HOSTS[HostFile.load(folder / HOST_FILE).host](folder, runner, truncate=truncate)
