"""Runs a project's jobs in the test's own process, one after the other, without Snakemake's scheduler.

Snakemake only reads the rules. The jobs, their keys and the cache are those of a real build, and a job sees the faults
that the test has planted.
"""

import atexit
import importlib
import io
import logging
import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from coremltools.converters.mil import Builder

from edgekiln.commands.rules import read_rules
from edgekiln.errors import KilnError
from edgekiln.parity.verdict import Parity
from edgekiln.pipeline import workflow
from edgekiln.pipeline.environment import JOB_VARIABLES
from edgekiln.store.atomic import replacing
from edgekiln.store.cache import CACHE, Cache
from edgekiln.store.freshness import Jobs
from edgekiln.store.running.execute import JOB_LOG, complete
from edgekiln.store.running.process import explain

shared_results = None  # A folder, for a test that may take the results of an earlier test's job with the same key.
scratch_folder = Path(tempfile.gettempdir(), "tmp")  # It holds the projects, and any package beside one.
forks_every_job = False  # Then no job sees what an earlier one has left in a library, as in a real build.
_LIBRARY_MODULES = set()
# Qualcomm's compiler writes how many graphs it has seen. ExecuTorch's tokenizer crashes beside other libraries.
_FORKED_TARGETS = ("qnn", "llm-runner")
_CONVERTERS = ("onnx", "coreml", "executorch", "genai", "llm_runner")
_SHARED_STEPS = ("export", "export_fused", *(f"{name}_convert" for name in _CONVERTERS))


def build(folder, target, forced=()):
    """Builds a target, and returns what the user would have been told. `forced` names rules, as -R does."""
    said = io.StringIO()
    with chdir(folder), _as_a_job(said):
        kiln = rules()
        jobs = Jobs(kiln.rules.rules, kiln.project, lambda declared: declared.rule.name in forced)
        due = [job for job in jobs.lineage(jobs.job(target)) if jobs.is_due(job)]
        waited_for = (path for job in due for path in jobs.declared(job.output).waits if jobs.maker(path))
        checks = [check for check in map(jobs.job, dict.fromkeys(waited_for)) if jobs.is_due(check)]
        JOB_LOG.parent.mkdir(exist_ok=True)
        ordered = {job.name: job for last in (*checks, *due) for job in jobs.lineage(last)}
        try:
            for job in (job for job in ordered.values() if job in due or job in checks):
                is_late = jobs.declared(job.output).rule.script.is_late
                _run(kiln.rules.jobs_now().job(job.output) if is_late else job, said)
        except KilnError as error:
            error.said = said.getvalue()
            raise
    return said.getvalue()


def rules():
    with _without_exits():
        return read_rules()


@contextmanager
def as_a_command(said):
    with _without_exits(), _as_a_job(said), redirect_stdout(said), redirect_stderr(said):
        yield


@contextmanager
def _without_exits():
    def refuse(error):
        raise error

    with mock.patch.object(atexit, "register"), mock.patch.object(workflow, "stop", refuse):
        yield


def _run(job, said):
    Builder.name_count.clear()  # As in a new process. It numbers the ops of every later conversion.
    try:
        with _own_imports(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            complete(job, _build_or_share)
    except Exception as error:
        if not isinstance(error, KilnError):
            traceback.print_exc()
        with redirect_stderr(io.StringIO()):
            raise KilnError(explain(error, job.output, Path("the traceback above"))) from error
    finally:
        if job.step == "gate" and job.output.exists():
            print(Parity.load(job.output).summary(job.output), file=said)


def _build_or_share(job):
    if not shared_results or job.forced or job.step not in _SHARED_STEPS:
        return _build(job)
    earlier = shared_results / job.record().key
    if earlier.exists():
        _copy(earlier, job.output)
        return {"opened": []}
    if not (outcome := _build(job))["opened"]:
        with suppress(OSError), replacing(earlier) as scratch:
            _copy(job.output, scratch)
    return outcome


def _build(job):
    if forks_every_job or any(name in f"{job.output} {job.params}" for name in _FORKED_TARGETS):
        return _build_in_a_fork(job)
    return {"opened": job.build()}


def _build_in_a_fork(job):
    reader, writer = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        said = io.StringIO()
        logging.getLogger("edgekiln").handlers[:] = [logging.StreamHandler(said)]
        try:
            writer.send((job.build(), None, said.getvalue()))
        except Exception as error:
            cause = str(error) if isinstance(error, KilnError) else traceback.format_exc()
            writer.send((None, cause, said.getvalue()))
        finally:
            os._exit(0)
    writer.close()
    opened, cause, said = reader.recv()
    os.waitpid(child, 0)
    for line in said.splitlines():
        logging.getLogger("edgekiln").warning(line)
    if cause:
        raise KilnError(cause)
    return {"opened": opened}


def _copy(source, destination):
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, destination)


@contextmanager
def _as_a_job(said):
    handler, logger = logging.StreamHandler(said), logging.getLogger("edgekiln")
    logger.addHandler(handler)
    try:
        with mock.patch.dict(os.environ, JOB_VARIABLES | {CACHE: Cache.of_project().model_dump_json()}):
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _own_imports():
    """A job imports the project's code afresh, as a test may have edited it since an earlier import."""
    hidden = _without_users_modules()
    try:
        with mock.patch.object(sys, "path", list(sys.path)):
            importlib.invalidate_caches()
            yield
    finally:
        _without_users_modules()
        sys.modules.update(hidden)


def _without_users_modules():
    new = [name for name in sys.modules.keys() - _LIBRARY_MODULES if sys.modules[name] is not None]
    places = {name: vars(sys.modules[name]).get("__file__") or vars(sys.modules[name]).get("__path__") for name in new}
    users = [name for name, place in places.items() if str(scratch_folder) in str(place)]
    _LIBRARY_MODULES.update(set(new) - set(users))
    return {name: sys.modules.pop(name) for name in users}
