"""Sets up the environment that jobs run in."""

import hashlib
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import edgekiln
from edgekiln.host.text.clock import BUILD_DATE, FIXED_DATE
from edgekiln.store.hashes import STATE
from edgekiln.store.keys.code import WORKFLOW
from edgekiln.store.keys.packages import installed_version

JOB_VARIABLES = {
    "PYTHONHASHSEED": "0",  # Model code may iterate over a set.
    "USE_HUB_KERNELS": "0",  # Or transformers downloads and runs code from the hub.
    "GOMP_SPINCOUNT": "10000",  # With more threads than free cores, longer spinning triples a job's time.
    # Each large tensor is mapped anew, and faulting it in by small pages takes a quarter of a gate's time.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    FIXED_DATE: BUILD_DATE,  # For chat templates that write the date.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}


@cache
def pins() -> dict[str, str]:
    """Gives the versions that envs/requirements.txt installs."""
    text = (WORKFLOW / "envs" / "requirements.txt").read_text()
    return {name.lower().replace("-", "_"): version for name, version in re.findall(r"(?m)^([\w.-]+)==(\S+)", text)}


def pinned_version(package: str) -> str:
    """With --sdm conda, jobs use the pinned packages and not those beside Snakemake."""
    return pins().get(package.lower()) or installed_version(package)


def library_path() -> str:
    """Gives a folder from which a conda job imports this very edgekiln, and nothing else of the outer environment."""
    package = Path(edgekiln.__file__).resolve().parent
    link = STATE / "library" / "edgekiln"
    if link.resolve() != package:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(package)
    return str(link.parent.absolute())


def runner_sources() -> dict[str, str]:
    """The C++ runner's files lie outside the project, so their hashes are params and not inputs."""
    files = filter(Path.is_file, sorted((WORKFLOW / "runner").iterdir()))
    hashes = {path.name: hashlib.md5(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() for path in files}
    return hashes | {"platform": f"{platform.system()} {platform.machine()}"}
