"""What a change rebuilds, under the real Snakemake."""

import ast
import os
import re
import shutil
from pathlib import Path

import pytest
import tiny
from projects import CALIBRATION, COMPARISON, DIAGNOSIS, PACKAGE, PARITY, RELEASE, ROOT, WEIGHTS, Project, contents

from edgekiln.errors import KilnError
from edgekiln.store import snakemake as adapter

MEASUREMENT = "results/measurements/coreml/encoder_static_fp16.json"
HOST = "results/host/encoder_static_fp16"
CHECKS = {MEASUREMENT, DIAGNOSIS, PARITY, COMPARISON, RELEASE}
SHIPPING = {COMPARISON, RELEASE}  # These also follow the history.
GRAPHS = {f"results/graphs/encoder_static/{name}.graph" for name in ("L8", "L16", "marker")}
USERS_OF_THE_TASK = GRAPHS | {
    "results/layouts/tiny.json",
    CALIBRATION,
    HOST,
    MEASUREMENT,
    DIAGNOSIS,
    COMPARISON,
    RELEASE,
}
VALUES = {WEIGHTS, CALIBRATION, PACKAGE, HOST} | CHECKS


def assert_nothing_to_do(project, **options):
    run = project.snakemake(**options)
    assert "Nothing to be done" in run.stdout
    assert re.match("apple .* PASS", run.stdout.splitlines()[-1])


def due(project, **options):
    """The results that `why` would rebuild for a cause of their own."""
    lines = project.edgekiln("why", RELEASE, **options).splitlines()
    return {line.partition(":")[0] for line in lines if line.endswith("would rebuild")}, "\n".join(lines)


def test_a_first_build_is_quiet_and_ends_with_the_verdict(built_once):
    run = built_once.first_run
    assert re.match(r"apple .* PASS \(emulated\)", run.stdout.splitlines()[-1])
    assert "Running MIL" not in run.stdout
    assert "Running MIL" in (built_once / "logs/coreml_convert/encoder_static_fp16.log").read_text()
    assert VALUES | {"results/graphs/encoder_static/L8.graph"} <= run.built
    assert not run.restored


def test_moving_the_project_and_touching_everything_build_nothing(built):
    assert_nothing_to_do(built)  # The fixture is a moved copy.
    for age, path in enumerate(sorted(built.folder.rglob("*"), reverse=True)):
        os.utime(path, (1e9 + age, 1e9 + age))
    assert_nothing_to_do(built)
    for age, path in enumerate(sorted(built.folder.rglob("*"))):
        os.utime(path, (4e9 + age, 4e9 + age))
    run = built.snakemake()
    assert run.built == run.restored == set()
    assert built.git("status", "--porcelain") == ""


def test_one_more_bucket(built):
    built.set("graphs.encoder_static.buckets", [8, 12, 16])
    run = built.snakemake()
    assert (run.built, run.restored) == ({"results/graphs/encoder_static/L12.graph", PACKAGE} | CHECKS, set())


def test_a_gate_threshold_or_the_evaluation_samples_build_no_artifact(built):
    built.set("releases.apple.gates.rel_l2_mean", 0.009)
    assert built.snakemake().built == {DIAGNOSIS, PARITY, COMPARISON, RELEASE}
    built.write("data/evaluation.txt", "\n".join(tiny.texts(5)))
    assert built.snakemake().built == CHECKS


def test_saving_the_samples_another_way_stops_at_the_calibration(built):
    (built / "data/calibration.txt").write_bytes("\r\n".join(tiny.texts(1)).encode("utf-8-sig"))
    assert built.build() == {CALIBRATION, MEASUREMENT, DIAGNOSIS}


def test_a_new_checkpoint_and_then_the_old_commit(built):
    old, first = contents(RELEASE), built.git("rev-parse", "HEAD")
    built.train(300)
    built.dvc("add", "checkpoints/step_300.pt")
    assert "input checkpoints/step_300.pt was added" in due(built)[1]
    run = built.snakemake()
    assert (run.built, run.restored) == (VALUES, set())
    assert contents(RELEASE) != old
    built.commit()

    built.git("checkout", "-q", first)
    (built / "checkpoints/step_300.pt").unlink()
    assert built.snakemake().built <= SHIPPING
    assert contents(RELEASE) == old
    assert built.git("status", "--porcelain") == ""


def test_a_checkpoint_changed_with_its_size_and_mtime_kept(built):
    path = built / "checkpoints/step_200.pt"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(contents(path).index(tiny.overflowing_model(200).final_norm.weight.detach().numpy().tobytes()) + 2)
        file.write(b"\0")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert {WEIGHTS, CALIBRATION, PACKAGE} | CHECKS <= built.snakemake().built <= VALUES


def test_an_older_setting_is_restored(built):
    old = contents(RELEASE)
    built.set("graphs.encoder_static.buckets", [16])
    built.build()
    built.set("graphs.encoder_static.buckets", [8, 16])
    run = built.snakemake()
    assert (run.built, run.restored) == (SHIPPING, {PACKAGE} | CHECKS - SHIPPING)
    assert contents(RELEASE) == old


USERS_OF_MODULES = {
    "targets/coreml/build/specialise.py": {PACKAGE},
    "targets/coreml/executor/ops.py": {MEASUREMENT, DIAGNOSIS, COMPARISON},
    "host/tasks/text_encoder/__init__.py": USERS_OF_THE_TASK,
    "host/tasks/whisper.py": set(),
    "tasks/whisper/entry.py": set(),
    "tasks/speech/gates.py": set(),
    "calibration/ranges.py": {CALIBRATION},
    "weights/checkpoints/average.py": {WEIGHTS},
    "graphs/rewrites/padding.py": GRAPHS,
    "commands/why.py": set(),
    "config/model.py": set(),
    "targets/onnx/__init__.py": set(),
}


def copy_of_the_library(folder):
    for name in ("src", "scripts", "rules"):
        shutil.copytree(ROOT / name, folder / name)
    return folder / "src/edgekiln", {"PYTHONPATH": str(folder / "src")}


def test_an_edited_library_module_is_due_in_exactly_the_stages_that_use_it(built, tmp_path):
    library, environment = copy_of_the_library(tmp_path / "edited")
    for module in USERS_OF_MODULES:
        (library / module).write_text((library / module).read_text() + "EDITED = True\n")
    results, text = due(built, env=environment)
    assert results == set().union(*USERS_OF_MODULES.values())
    causes = dict(re.findall(r"(?m)^(\S+): would rebuild\n((?: .*\n?)*)", text))
    for module, users in USERS_OF_MODULES.items():
        assert {result for result, why in causes.items() if f"edgekiln/{module}" in why} == users, module


def test_comments_docstrings_and_layout_rebuild_nothing(built, tmp_path):
    library, environment = copy_of_the_library(tmp_path / "edited")
    for path in [*library.rglob("*.py"), *(tmp_path / "edited/scripts").glob("*.py")]:
        reworded = path.read_text().replace('"""', '"""Reworded. ', 1)
        path.write_text(f"# A comment.\n{ast.unparse(ast.parse(reworded))}\n")
    assert_nothing_to_do(built, env=environment)


@pytest.mark.parametrize("is_needed", [True, False])
def test_a_private_name_that_snakemake_has_lost_is_named(built, monkeypatch, is_needed):
    monkeypatch.setattr(adapter, *(("_NEEDED", ["dag.lost"]) if is_needed else ("_WANTED", {"dag.lost": "it is slow"})))
    built.set("graphs.encoder_static.buckets", [16])
    run = built.snakemake(fails=is_needed)
    assert "has no `dag.lost`" in run.stdout and (PACKAGE in run.built) != is_needed


def test_a_package_version_rebuilds_exactly_the_stages_that_use_it(built, tmp_path):
    Project(tmp_path).write("site/protobuf-99.0.dist-info/METADATA", "Name: protobuf\nVersion: 99.0\n")
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT / "src")])}
    assert "package protobuf is 99.0, and was " in due(built, env=environment)[1]
    assert built.snakemake(env=environment).built == {
        "results/programs/coreml/encoder_static_fp16",
        PACKAGE,
        MEASUREMENT,
        DIAGNOSIS,
        COMPARISON,
    }


def test_a_module_that_the_users_model_imports_is_in_the_key(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    project.write("layers/__init__.py", "")
    project.write("layers/act.py", "from .gain import GAIN\n")
    project.write("layers/gain.py", "GAIN = 2.0\n")
    project.write("layers/unused.py", "")
    project.use_own_encoder("return self.fc(x) * GAIN", imports="from layers.act import GAIN")
    graph = "results/graphs/encoder_static/L8.graph"
    project.build(graph)
    before = contents(graph)
    project.write("layers/unused.py", "X = 1\n")
    assert project.build(graph) == set()
    project.write("layers/gain.py", "GAIN = 30.0\n")
    assert project.snakemake(graph, env={}).built >= {graph}  # A new process, as this one has imported the module.
    assert contents(graph) != before


def test_code_that_the_key_cannot_see_is_refused(project):
    project.write("training/helper.py", "GAIN = 2.0\n")
    project.use_own_encoder("return x * GAIN", "import sys; sys.path.insert(0, 'training'); from helper import GAIN")
    run = project.snakemake("results/graphs/encoder_static/L8.graph", fails=True, env={})
    assert "training/helper.py: the task loads it in a way" in run.stdout.splitlines()[-1]


def test_the_jobs_launcher_under_another_name_is_not_the_users_code(project):
    """The encoder lists `__main__` under a second name, as multiprocessing does when a job first imports it."""
    project.use_own_encoder("return x", "import sys; sys.modules['__again__'] = sys.modules['__main__']")
    graph = "results/graphs/encoder_static/L8.graph"
    assert graph in project.snakemake(graph, env={}).built


def test_a_samples_file_renamed_to_another_format_is_read_again(built):
    built.set("models.tiny.evaluation", shutil.copy("data/evaluation.txt", "data/evaluation.csv"))
    with pytest.raises(KilnError, match="`text` column"):
        built.build()


def test_an_edited_output_and_a_corrupt_cache_are_never_trusted(built):
    good, blobs = contents(PACKAGE), Path(PACKAGE, "Data/com.apple.CoreML/weights/weight.bin")
    (cached,) = [path for path in Path(".dvc/cache").rglob("*") if path.is_file() and contents(path) == contents(blobs)]
    blobs.write_bytes(contents(blobs)[:-1] + b"!")
    assert f"output {PACKAGE} was modified" in due(built)[1]
    run = built.snakemake(PACKAGE)
    assert (run.built, run.restored, contents(PACKAGE)) == (set(), {PACKAGE}, good)

    cached.chmod(0o644)
    cached.write_bytes(b"rot")
    blobs.unlink()
    assert built.snakemake(PACKAGE).built == {PACKAGE}
    assert (contents(PACKAGE), contents(cached)) == (good, contents(blobs))


@pytest.mark.parametrize("flags", [["-f", PACKAGE], [PACKAGE, "-R", "coreml_link"]])
def test_forcing_really_rebuilds(built, flags):
    good = contents(PACKAGE)
    assert built.snakemake(*flags).built == {PACKAGE}
    assert contents(PACKAGE) == good


def test_a_dry_run_changes_nothing_and_config_flags_count(built):
    run = built.snakemake("-n", "--config", "graphs={encoder_static: {buckets: [16, 24]}}")
    assert "Tracing encoder_static at length 24" in run.stdout
    assert (run.built, built.git("status", "--porcelain")) == (set(), "")


def test_another_folder_and_process_give_the_same_bytes_with_no_path_in_them(built_once, project):
    project.train(100, 200)
    project.set("models.tiny.checkpoints", {"glob": "checkpoints/step_*.pt", "average_last": 2})
    project.snakemake(env={})
    theirs = {name: content for name, content in contents(built_once / "results").items() if "records/" not in name}
    del theirs["report.html"]
    assert {name: content for name, content in contents("results").items() if name != "report.html"} == theirs
    for marker in (project.folder.parent, ROOT, "conversion_date"):
        assert [name for name, content in theirs.items() if str(marker).encode() in content] == []


def test_a_wrong_target_or_key_gets_the_nearest_valid_one(built):
    run = built.snakemake("results/coreml/encoder_statc_fp16.mlpackage", fails=True)
    assert run.stdout.splitlines()[-1].endswith(f"Did you mean '{PACKAGE}'?")
    assert f"Did you mean '{RELEASE}'" in built.snakemake("results/relase/apple", fails=True).stdout
    built.set("graphs.encoder_static.bucket", [8])
    assert built.snakemake(fails=True).stdout.splitlines()[-1].endswith("Did you mean 'buckets'?")


def test_odd_characters_in_paths_stay_text(built):
    name = "data/my {texts} $(touch x) ${y} é.txt"
    shutil.copy("data/evaluation.txt", name)
    built.set("models.tiny.evaluation", name)
    built.write("data/calibration.txt", "\n".join(tiny.texts(1)) + "\n")
    built.snakemake()
    assert not (built / "x").exists()
    assert "up to date" in built.dvc("status")


@pytest.mark.parametrize("cores", [1, 2])
def test_torch_gets_the_threads_that_snakemake_gives_the_job(built, cores):
    built.use_own_encoder("raise ValueError(f'{torch.get_num_threads()} threads')")
    run = built.run("snakemake", f"-j{cores}", CALIBRATION, "--set-threads", "calibrate=2", fails=True)
    assert f"ValueError: {cores} threads" in run.stdout


def test_a_first_build_may_name_several_targets(project):
    targets = ["results/graphs/encoder_static/L8.graph", WEIGHTS]
    assert project.snakemake(*targets).built >= set(targets)
