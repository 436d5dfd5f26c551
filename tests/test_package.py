"""What the package asks pip for."""

import json
import sys
import tomllib

from packaging.requirements import Requirement
from projects import ROOT

from edgekiln.extras import EXTRAS

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pinned(name):
    return dict(line.split("==") for line in (ROOT / "envs" / name).read_text().splitlines() if "==" in line)


def test_each_range_starts_at_the_oldest_tested_version_and_holds_the_newest():
    apart = pinned("requirements-dev.txt") | pinned("requirements-vendors.txt")
    listed = [
        *PROJECT["dependencies"],
        *(each for extra in PROJECT["optional-dependencies"].values() for each in extra),
    ]
    for each in (each for each in map(Requirement, listed) if each.name != "edgekiln"):
        oldest = (apart | pinned("requirements-oldest.txt"))[each.name]
        assert {f">={oldest}", f"=={oldest}"} & set(map(str, each.specifier))
        assert (apart | pinned("requirements.txt"))[each.name] in each.specifier


def test_without_extras_a_release_runs_and_verifies_and_init_names_the_extra(built):
    built.ship("onnx", "encoder_static", "fp32")
    absent = [
        *EXTRAS["build"],
        *EXTRAS["executorch"],
        *EXTRAS["speech"],
        "coremltools",
        "onnx",
        "onnx_ir",
        "huggingface_hub",
    ]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from edgekiln.commands.main import *; exit(main())"
    )
    assert json.loads(built.run(sys.executable, "-c", script, "run", "app", "w1").stdout)["hidden"]
    assert "ok: encoder_static" in built.run(sys.executable, "-c", script, "verify", "app").stdout
    assert "'edgekiln[coreml]'" in built.run(sys.executable, "-c", script, "run", "apple", "w1", fails=True).stdout
    assert "pip install 'edgekiln[build]'" in built.run(sys.executable, "-c", script, "init", "new", fails=True).stdout
    assert not (built / "new").exists()
