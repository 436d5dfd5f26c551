"""Implements `edgekiln verify`, which checks a release here and, on a Mac, on each compute unit."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from edgekiln.commands.releases import prepare_runtime, release_folder
from edgekiln.config import paths
from edgekiln.config.load import CONFIG_FILE
from edgekiln.errors import KilnError
from edgekiln.host.release.manifest import Manifest
from edgekiln.registry import target_named
from edgekiln.release.verify import check_files, verify, verify_with_kotlin


def verify_release(
    name: str, out: Path | None, client: str | None = None, *, trust_code: bool = False
) -> Iterator[str]:
    with _candidate(name) as folder:
        if client:
            yield from (f"ok: {line}" for line in verify_with_kotlin(folder))
            return
        manifest = Manifest.of(folder)
        prepare_runtime(folder)
        reference = target_named(manifest.target).device
        device = resolve_name(reference)() if reference else None
        if not (device and all(device.loads(folder / graph.artifact) for graph in manifest.graphs.values())):
            yield from (f"ok: {line}" for line in verify(folder, trust_code=trust_code))
            if device:
                yield f"note: {device.requirement}, so no verification was written"
            return
        from edgekiln.release.on_device import replay_on_device

        yield f"ok: {check_files(folder, manifest)}"
        found = replay_on_device(folder, device)
    yield from (f"{'ok' if replay.passed else 'bad'}: {replay.line()}" for replay in found.replays)
    out = out or Path(paths.VERIFICATION.format(release=Path(manifest.release).name))
    out.parent.mkdir(parents=True, exist_ok=True)
    found.save(out)
    yield f"Wrote {out}."
    if found.verdict != "pass":
        raise KilnError(f"{out}: {device.remedy}.")


@contextmanager
def _candidate(name: str) -> Iterator[Path]:
    """A release that waits for its verification has no folder yet, or only an older one."""
    if not CONFIG_FILE.exists() or Path(name, "manifest.json").exists() or not find_spec("snakemake"):
        yield release_folder(name)
        return
    from edgekiln.commands.rules import read_rules
    from edgekiln.release.bundle import bundle

    kiln = read_rules()
    if name not in kiln.project.releases or not kiln.project.releases[name].verified:
        yield release_folder(name)
        return
    job = kiln.rules.jobs_now().declared(kiln.project.releases[name].folder).job
    if absent := [path for role, path in job.inputs.items() if role != "verification" and not path.exists()]:
        raise KilnError(f"{absent[0]}: is missing. Get it with `dvc pull`, or build {job.inputs['parity']}.")
    with tempfile.TemporaryDirectory() as scratch:
        bundle(Path(scratch, name), job.inputs, name, job.params["target"], job.params["graphs"])
        yield Path(scratch, name)
