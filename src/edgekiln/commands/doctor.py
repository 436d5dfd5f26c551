"""Implements `edgekiln doctor`, which checks that the installation and the project are fit to build."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from edgekiln.commands.rules import read_rules
from edgekiln.config.load import CONFIG_FILE
from edgekiln.errors import KilnError
from edgekiln.extras import EXTRAS, MACHINES, is_hollow, missing
from edgekiln.pipeline.environment import pins
from edgekiln.store.cache import dvc_root
from edgekiln.store.keys.packages import installed_version

Finding = tuple[str, str]  # ok, note or fault; and what was found.

_PACKAGES = ("torch", "transformers", "coremltools", "onnxruntime", "executorch", "numpy", "peft", "snakemake", "dvc")
_STYLES = {"ok": "green", "note": "yellow", "fault": "red"}


def doctor() -> None:
    findings = [*_packages(), *_machine(), *_project()]
    console = Console(soft_wrap=True, highlight=False)
    for level, text in findings:
        console.print(Text.assemble((f"{level:6}", _STYLES[level]), text))
    if any(level == "fault" for level, _ in findings):
        raise KilnError("A build would fail. Mend the faults above.")


def _packages() -> Iterator[Finding]:
    for package in _PACKAGES:
        found, pinned = installed_version(package), pins()[package]
        if is_hollow(package):
            yield "note", missing(package)
        elif found == pinned:
            yield "ok", f"{package} {found}"
        elif found == "absent" and any(package in packages for packages in EXTRAS.values()):
            yield "note", missing(package)
        else:
            level = "fault" if found == "absent" else "note"
            yield (
                level,
                f"{package} is {found}; edgekiln is tested with {pinned}: pip install {package}=={pinned}",
            )
    for package in (EXTRAS[extra][0] for extra in MACHINES if EXTRAS[extra][0] not in _PACKAGES):
        found = installed_version(package)
        yield ("note", missing(package)) if found == "absent" else ("ok", f"{package} {found}")


def _machine() -> Iterator[Finding]:
    if sys.platform == "darwin":
        yield "ok", "Core ML parity runs on Apple's runtime, and is emulated for a package that asks for a newer system"
    else:
        yield "note", "Core ML parity is emulated here; Apple's runtime needs a Mac"
    free = shutil.disk_usage(Path()).free / 1e9
    yield (
        "ok" if free > 5 else "note",
        f"{free:.0f} GB free; a build keeps about four times the size of the weights",
    )


def _project() -> Iterator[Finding]:
    if not CONFIG_FILE.exists():
        yield "note", f"no {CONFIG_FILE} here; make a project with: edgekiln init DIR"
        return
    if dvc_root() is None:
        yield (
            "note",
            "no DVC repository: builds work, but results are not tracked. Set it up with: edgekiln init .",
        )
    try:
        kiln = read_rules()
        now = kiln.rules.jobs_now()
        jobs = {job.name: job for release in kiln.releases for job in now.lineage(now.job(release))}
        due = sum(map(now.is_due, jobs.values()))
    except KilnError as error:
        yield "fault", str(error)
    else:
        yield from (("fault", f"the release {name} cannot be built: {why}") for name, why in kiln.left_out.items())
        yield "ok", f"{CONFIG_FILE} is valid and its files are there; {due} of {len(jobs)} jobs are due"
