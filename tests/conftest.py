import gc
import inspect
import os
import pickle
import shutil
import sys
from fnmatch import fnmatchcase

os.environ.update(USE_HUB_KERNELS="0", DVC_NO_ANALYTICS="1", ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
for role in ("AUTHOR", "COMMITTER"):
    os.environ.update({f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"})

from edgekiln.compat.transformers import import_models  # noqa: E402

import_models()  # As in a job, and for a user without the `vision` extra, transformers sees no torchvision.

# In full, before a job that runs in this process imports it without its torch frontend.
import coremltools  # noqa: E402, F401
import dvc  # noqa: E402, F401  Its log keeps the stream of this moment, which must not be one test's capsys.
import forked  # noqa: E402
import in_process  # noqa: E402
import pytest  # noqa: E402
import shortcuts  # noqa: E402
import torch  # noqa: E402
from filelock import FileLock  # noqa: E402
from hypothesis import settings  # noqa: E402
from projects import ROOT, Project  # noqa: E402

from edgekiln.store.running.process import GC_THRESHOLDS  # noqa: E402

# After torch.export, a CUDA build's first backward pass starts threads, and no later fork could use autograd.
torch.ones(1, requires_grad=True).sum().backward()
gc.set_threshold(*GC_THRESHOLDS)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
forked.warm_up()
shortcuts.take()
CONVERSIONS = ROOT / ".conversions_cache"  # By their jobs' keys, so they hold from one run of the tests to the next.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = [line for line in (ROOT / "tests/slow.txt").read_text().splitlines() if line and not line.startswith("#")]
    for item in items:
        matching = [line for line in lines if fnmatchcase(item.nodeid, "tests/" + line.lstrip("!").replace("[", "[[]"))]
        if matching and not matching[-1].startswith("!"):
            item.add_marker(pytest.mark.real)


def pytest_sessionstart(session):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        shortcuts.drop_old_conversions(CONVERSIONS)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test runs in an empty folder, and forgets the modules it imported from there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name] or os).get("__file__")):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def short_collections():
    """The converters collect garbage often, and would each time walk all that the libraries have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def share_conversions(request, tmp_path_factory, monkeypatch):
    """Converting takes most of the suite's time. A test that patches code, or compares two builds, does its own."""
    is_own = "monkeypatch" in inspect.signature(request.function).parameters or "same" in request.node.name
    monkeypatch.setattr(in_process, "shared_results", None if is_own else CONVERSIONS)
    monkeypatch.setattr(in_process, "scratch_folder", tmp_path_factory.getbasetemp())


@pytest.fixture
def project(tmp_path):
    """A tiny ModernBERT whose norm inputs overflow fp16 when squared. Nothing is built yet."""
    return Project.tiny(tmp_path)


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """The workers of pytest-xdist share it: the first to ask builds it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with FileLock(shared / "built.lock"):
        if not (kept := shared / "built.pickle").exists():
            kept.write_bytes(pickle.dumps(_first_build(shared / "built/project")))
    return pickle.loads(kept.read_bytes())


def _first_build(folder):
    project = Project.tiny(folder)
    project.train(100, 200)
    project.set("models.tiny.checkpoints", {"glob": "checkpoints/step_*.pt", "average_last": 2})
    project.edgekiln("init", ".")
    project.dvc("add", "checkpoints/step_100.pt", "checkpoints/step_200.pt")
    project.first_run = project.snakemake(env={})
    project.commit()
    return project


@pytest.fixture
def built(built_once, tmp_path, monkeypatch):
    """A copy of a project that real Snakemake built from two checkpoints, with git and DVC."""
    folder = tmp_path / "my project"
    shutil.copytree(built_once.folder, folder, symlinks=True)
    monkeypatch.chdir(folder)
    return Project(folder)
