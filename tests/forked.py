"""Runs the real Snakemake in a fork of the test's process, and its workers in a fork of that.

So a job sees the faults that the test has planted, and finds its libraries loaded.
"""

import atexit
import os
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import snakemake.cli

from edgekiln.store import execute, workers
from edgekiln.store.code import LIBRARY, is_installed


def snakemake_in(folder, arguments, environment):
    """Gives the exit status and all that was printed."""
    with tempfile.TemporaryDirectory() as scratch:
        output, imported = Path(scratch, "output"), Path(scratch, "imported")
        imported.touch()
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
    until_the_end, _held = os.pipe()
    if os.fork() == 0:
        os.close(_held)
        os.dup2(until_the_end, 0)
        os.environ.update(variables)
        workers.serve(stages)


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
