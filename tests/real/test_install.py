"""edgekiln as a new user gets it: installed outside the checkout, and led by the README alone."""

import json
import os
import re
import sys

import pytest
from projects import PACKAGE, ROOT, Project

pytestmark = pytest.mark.real


class Newcomer(Project):
    """Nothing of the environment that runs the tests is on its paths."""

    def environment(self, **variables):
        inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OMP_NUM_THREADS")}
        path = [each for each in os.environ["PATH"].split(os.pathsep) if not each.startswith(sys.prefix)]
        return inherited | {"PATH": os.pathsep.join([str(self / "../.venv/bin"), *path])} | variables

    def snakemake(self, *arguments, **options):
        """Always a new process, since a fork of this one would build with the tests' own packages."""
        return super().snakemake(*arguments, env={}, **options)


def test_every_command_in_the_readme(tmp_path):
    checkout = Newcomer(Project(ROOT).clone(tmp_path / "edgekiln").folder)
    blocks = re.findall(r"```sh\n(.*?)```", (checkout / "README.md").read_text(), re.DOTALL)
    # In one shell, and each block from the checkout. The tests' own output has tracebacks that are no failure.
    script = "".join(f"cd {checkout.folder}\n{block}" for block in blocks)
    checkout.run("bash", "-c", 'bash -ex -c "$0" > ../readme.log 2>&1 || { tail -40 ../readme.log; exit 1; }', script)
    for project, names in {
        "app": "apple android edge",
        "demo": "apple",
        "resnet": "apple android edge",
        "mine": "apple android edge",
    }.items():
        for name in names.split():
            report = json.loads((tmp_path / project / f"results/release/{name}/parity.json").read_text())
            print(project, name, report["metrics"])
            assert report["verdict"] == "pass"
    assert checkout.git("status", "--porcelain") == ""


@pytest.mark.parametrize("origin", ["wheel", "git URL"])
def test_an_install_with_one_extra_runs_the_main_job_and_names_the_others(tmp_path, origin):
    outside = Project(tmp_path)
    outside.run("python", "-m", "venv", ".venv")
    source = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # Older pips want a host in the URL.
    if origin == "wheel":
        outside.run(".venv/bin/pip", "wheel", "--no-deps", ROOT)
        source = next(tmp_path.glob("edgekiln-*.whl")).as_uri()
    outside.run(".venv/bin/pip", "install", "--no-compile", f"edgekiln[coreml] @ {source}")
    project = Newcomer(tmp_path / "empty")
    project.folder.mkdir()
    project.edgekiln("init", ".")
    assert PACKAGE in project.snakemake(PACKAGE).built
    assert str(tmp_path / ".venv") in project.run("python", "-c", "import edgekiln; print(edgekiln)").stdout
    assert "pip install 'edgekiln[onnx]'" in project.snakemake("results/release/android", fails=True).stdout
