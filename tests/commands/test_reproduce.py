import shutil
from pathlib import Path

import pytest
from projects import PACKAGE, Project, contents

from edgekiln.store.hashes import file_md5


@pytest.fixture
def history(built, tmp_path):
    """The project has moved on to other buckets since the commit HEAD~1, whose package this gives."""
    built.push(tmp_path / "remote")
    old = contents(PACKAGE)
    built.set("graphs.encoder_static.buckets", [16])
    built.build()
    built.snakemake()
    built.commit()
    return old


def test_an_old_artifact_comes_from_the_cache_or_the_remote_and_the_tree_is_untouched(built, history, tmp_path):
    now = contents("results")
    built.edgekiln("reproduce", "HEAD~1", PACKAGE)
    assert contents(next(Path(".edgekiln/reproduced").glob("*/*"))) == history
    assert (contents("results"), built.git("status", "--porcelain")) == (now, "")

    clone = built.clone(tmp_path / "clone")
    Project(tmp_path).write("site/protobuf-99.0.dist-info/METADATA", "Name: protobuf\nVersion: 99.0\n")
    said = clone.edgekiln("reproduce", "HEAD~1", PACKAGE, "--out", "../old", env={"PYTHONPATH": str(tmp_path / "site")})
    assert "package protobuf is 99.0" in said
    assert contents(tmp_path / "old") == history
    assert "Use --rebuild" in clone.edgekiln("reproduce", "HEAD", PACKAGE, fails=True)  # It was never pushed.


def test_a_rebuild_from_the_commits_inputs_is_identical_and_keeps_its_calibration(built, history):
    for path in (".dvc/cache", "checkpoints", "source"):
        shutil.rmtree(path)
    said = built.edgekiln("reproduce", "HEAD~1", PACKAGE, "--rebuild", "--out", "../old")
    assert "rebuilt, and identical" in said
    assert "Converting" in said
    assert contents("../old") == history


def test_a_rebuild_that_differs_from_the_record_is_an_error(built):
    graph = "results/graphs/encoder_static/L8.graph"
    for record in Path("results/records").iterdir():
        record.write_text(record.read_text().replace(file_md5(Path(graph)), "f" * 32))
    built.commit()
    assert f"records {'f' * 32}; {graph} differs" in built.edgekiln("reproduce", "HEAD", graph, "--rebuild", fails=True)


def test_what_a_commit_never_built_is_not_passed_off_as_its_artifact(built):
    built.set("graphs.encoder_static.buckets", [16])
    built.commit()
    assert "was out of date at HEAD (setting functions changed" in built.edgekiln(
        "reproduce", "HEAD", PACKAGE, fails=True
    )


def test_a_checkpoint_that_a_commit_added_but_never_built_counts_too(built):
    built.train(300)
    built.dvc("add", "checkpoints/step_300.pt")
    built.commit()
    assert "was out of date at HEAD" in built.edgekiln("reproduce", "HEAD", PACKAGE, fails=True)


def test_bad_arguments(built):
    assert "nosuch: git says" in built.edgekiln("reproduce", "nosuch", PACKAGE, fails=True)
    assert f"Did you mean '{PACKAGE}'" in built.edgekiln("reproduce", "HEAD", PACKAGE[:-1], fails=True)
    assert "is already there" in built.edgekiln("reproduce", "HEAD", PACKAGE, "--out", "data", fails=True)
    assert Path("data/evaluation.txt").exists()
