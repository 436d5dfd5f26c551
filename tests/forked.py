"""Runs the real Snakemake in a fork of the test's process, and its workers in a fork of that.

So a job sees the faults that the test has planted, and finds its libraries loaded.
"""

import atexit
import gc
import os
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import snakemake.cli
from coremltools.converters.mil import Builder

from edgekiln.registry import built_in_tasks, hosts, targets
from edgekiln.store.keys.code import LIBRARY, WORKFLOW, closure
from edgekiln.store.keys.packages import installed_version, is_installed
from edgekiln.store.running import execute, workers


def warm_up():
    """Fills the caches that each fork would otherwise fill anew."""
    snakemake.cli.get_argument_parser()
    modules = [entry.task.partition(":")[0] for entry in built_in_tasks().values()] + ["edgekiln.tasks.own_model"]
    by_name = [*hosts().values(), *(each.runner for each in targets().values())]
    modules += [reference.partition(":")[0] for reference in by_name]
    for script in (WORKFLOW / "scripts").glob("*.py"):
        for package in closure(script, modules).packages:
            installed_version(package)


def snakemake_in(folder, arguments, environment):
    """Gives the exit status and all that was printed."""
    with tempfile.TemporaryDirectory() as scratch:
        output, imported = Path(scratch, "output"), Path(scratch, "imported")
        imported.touch()
        gc.freeze()  # Or the child's collections would copy every page.
        if (child := os.fork()) == 0:
            _run(folder, arguments, environment, output, imported)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        for name in imported.read_text().split():  # Later builds are spared these imports.
            with suppress(Exception):
                import_module(name)
        return status, output.read_text()


def _run(folder, arguments, environment, output, imported):
    status = 1
    try:
        atexit._clear()
        Builder.name_count.clear()  # As in a new process. It numbers the ops of every later conversion.
        os.chdir(folder)
        os.environ.update(environment)
        for descriptor in (1, 2):
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1) for descriptor in (1, 2))
        workers.spawn, execute.Job.build = _spawn, _noting_imports(execute.Job.build, imported)
        try:
            snakemake.cli.main(arguments)
        except SystemExit as end:
            status = end.code or 0
        with imported.open("a") as file:
            print(*(name for name in sys.modules if name.startswith(("snakemake", "dvc"))), file=file)
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _spawn(stages, variables):
    """Only the first stage, since all is imported already and forking so large a process is slow."""
    first, *later = (socket.socket(fileno=os.dup(descriptor)) for descriptor in stages)
    for listener in later:
        Path(listener.getsockname()).unlink()
    until_the_end, _ = os.pipe()
    if os.fork() == 0:
        os.dup2(until_the_end, 0)
        _release_pipes()
        os.environ.update(variables)
        gc.freeze()
        workers.serve_stage(first)


def _release_pipes():
    """Another thread may be starting a user's rule, and would wait for ever on a pipe that this fork has inherited."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for entry in Path("/dev/fd").iterdir():
        if int(entry.name) > 2 and entry.is_fifo():
            os.dup2(nothing, int(entry.name))


def _noting_imports(build, imported):
    def noting(job):
        before = set(sys.modules)
        try:
            return build(job)
        finally:
            files = {name: vars(sys.modules[name] or os).get("__file__") for name in sys.modules if name not in before}
            paths = {name: Path(file) for name, file in files.items() if isinstance(file, str)}
            with imported.open("a") as file:
                print(*(name for name, p in paths.items() if is_installed(p) or p.is_relative_to(LIBRARY)), file=file)

    return noting
