"""A build beside another run, and a build that is cut short."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from projects import RELEASE, WEIGHTS, contents

from edgekiln.release import bundle
from edgekiln.release.verify import verify
from edgekiln.store.atomic import move_over

STALLING = """
import os, sys, time
def hook(event, arguments):
    name = str(arguments[0]) if event == "open" and "w" in str(arguments[1]) else ""
    if ".scratch" in name and name.endswith(os.environ["STALL_AT"]) and not os.path.exists("stalled"):
        open("stalled", "w").close()
        while not os.path.exists("go on"):
            time.sleep(0.05)
sys.addaudithook(hook)
"""


@contextmanager
def stalled(project, target, file):
    """Gives a Snakemake whose job waits, as it is about to write that file, for the file `go on`."""
    project.write("hang/sitecustomize.py", STALLING)
    path = os.pathsep.join(filter(None, ["hang", os.getenv("PYTHONPATH")]))
    environment = project.environment(PYTHONPATH=path, STALL_AT=file)
    command = ["snakemake", "-j1", target]
    process = subprocess.Popen(
        command,
        env=environment,
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
        # Tests that a script starts in the background ignore Ctrl-C, and the build would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        deadline = time.monotonic() + 180
        while not Path("stalled").exists():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stamps():
    """Snakemake keeps a log of its own."""
    files = (path for path in Path().rglob("*") if path.is_file() and ".snakemake" not in path.parts)
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in files}


def test_a_dry_run_writes_nothing_and_goes_by_content(built):
    for path in sorted(Path("results").rglob("*"), reverse=True):
        path.touch()
    before = stamps()
    assert "Nothing to be done" in built.snakemake("-n").stdout
    assert stamps() == before
    built.train(300)
    before = stamps()
    assert WEIGHTS in built.snakemake("-n").stdout
    assert stamps() == before


def test_neither_a_dry_run_nor_a_second_build_disturbs_the_first(built):
    built.train(300)
    with stalled(built, WEIGHTS, "provenance.json") as first:
        assert WEIGHTS in built.snakemake("-n").stdout
        assert "cannot be locked" in built.snakemake(WEIGHTS, fails=True).stdout
        Path("go on").touch()
        said = first.communicate(timeout=120)[1]
        assert first.returncode == 0, said
    assert built.snakemake(WEIGHTS).built == set()


def test_after_kill_9_nothing_is_lost_and_the_next_build_goes_on(built):
    before = contents(WEIGHTS)
    built.train(300)
    with stalled(built, WEIGHTS, "provenance.json"):
        pass
    assert list(Path("results/.scratch").rglob("model.safetensors"))
    assert contents(WEIGHTS) == before
    assert "--unlock" in built.snakemake(WEIGHTS, fails=True).stdout
    built.snakemake("--unlock")
    assert built.snakemake(WEIGHTS).built == {WEIGHTS}
    assert not list(Path("results/.scratch").iterdir())


def test_ctrl_c_while_bundling_ends_with_what_was_not_done(built):
    before = contents(RELEASE)
    built.set("releases.apple", {"target": "coreml", "graphs": {"encoder_static": "fp16"}, "copy_to": "app"})
    built.set("releases.apple.gates.rel_l2_mean", 0.009)
    with stalled(built, RELEASE, "manifest.json") as build:
        os.killpg(build.pid, signal.SIGINT)
        said = build.communicate(timeout=120)[1]
    (line,) = said.partition("Bundling apple\n")[2].splitlines()
    assert line.startswith("Interrupted.") and line.endswith("apple was NOT bundled or delivered.")
    assert contents(RELEASE) == before


def test_a_refused_delivery_ends_with_what_was_not_done(built):
    built.write("app/manifest.json", '{"name": "My app"}')
    built.set("releases.apple.copy_to", "app")
    *_, error, _, _, last = built.snakemake(fails=True).stdout.splitlines()
    assert "manifest.json: is in the way" in error and "PASS (emulated), NOT delivered" in last


def test_the_release_is_whole_at_every_moment_of_its_job(built, monkeypatch):
    """A kill at any of these moments would leave what the watcher sees."""
    built.set("releases.apple.gates.rel_l2_mean", 0.009)
    watcher = "until [ -e done ]; do [ -e $0/manifest.json ] || exit 1; done"
    with subprocess.Popen(["sh", "-c", watcher, RELEASE]) as watching:
        try:
            assert RELEASE in built.build()
            built.set("releases.apple.gates.rel_l2_mean", 0.008)
            monkeypatch.setattr(bundle, "bundle", lambda *_, **__: os._exit(9))
            built.snakemake(fails=True)
        finally:
            Path("done").touch()
    assert watching.returncode == 0 and list(verify(Path(RELEASE)))


def test_a_folder_replaces_another_in_one_step(monkeypatch):
    for name in ("new", "old"):
        Path(name).mkdir()
        Path(name, name).touch()
    monkeypatch.setattr(Path, "rename", lambda *_: pytest.fail("The old folder was moved aside first."))
    move_over(Path("new"), Path("old"))
    assert list(map(str, Path().rglob("*"))) == ["old", "old/new"]
