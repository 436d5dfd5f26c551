"""What each released version stored for tiny projects. These files are never written again."""

import json
import shutil
from pathlib import Path

import owned
import pytest
import tiny
import yaml

import edgekiln.host
from edgekiln.calibration.decisions import Calibration
from edgekiln.host.release.manifest import Manifest
from edgekiln.parity.measurement import Measurement
from edgekiln.parity.timings import Costs
from edgekiln.parity.verdict import Parity
from edgekiln.release.verify import verify
from edgekiln.store.dvc.stages import committed_records, lock_agrees
from edgekiln.weights.quantized.treatments import Decisions

V1, EC12077 = Path(__file__).parent / "v1", Path(__file__).parent / "ec12077"


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Calibration, "calibration.json"),
        (Measurement, "measurement.json"),
        (Parity, "release/parity.json"),
        (Manifest, "release/manifest.json"),
    ],
)
def test_a_document_opens_whole(kind, name):
    assert kind.load(V1 / name).model_dump(mode="json", exclude_unset=True) == json.loads((V1 / name).read_bytes())


def test_the_release_verifies_and_runs():
    assert len(list(verify(V1 / "release"))) == 3
    text = tiny.texts(3)[2]
    assert (
        tiny.rel_l2(edgekiln.host.load(V1 / "release").encode(text), tiny.output(tiny.overflowing_model(), text)) < 0.01
    )


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        (Parity, "**/parity*.json"),
        (Manifest, "*/release/manifest.json"),
        (Measurement, "*/measurement.json"),
        (Costs, "*/costs.json"),
        (Decisions, "host3/decisions.json"),
        (Decisions, "host5/int4.json"),
    ],
)
def test_a_document_of_ec12077_opens_whole(kind, pattern):
    files = sorted(EC12077.glob(pattern))
    assert files
    for file in files:
        assert kind.load(file).model_dump(mode="json", exclude_unset=True) == json.loads(file.read_bytes())


@pytest.mark.parametrize(
    ("name", "ask"),
    [
        ("host2", lambda host: host.generate("w1 w2 w3", 6)),
        ("host3", lambda host: host.run(owned.frames(2))["output"]),
        ("host4", lambda host: host.score("w1", ["w2 w3", "w4"])),
        ("host5", lambda host: host.generate("Why?", 4)),
    ],
)
def test_a_release_of_ec12077_verifies_and_answers_as_it_did(name, ask):
    assert list(verify(EC12077 / name / "release"))
    answer, then = (
        ask(edgekiln.host.load(EC12077 / name / "release")),
        json.loads((EC12077 / name / "answer.json").read_text()),
    )
    assert answer == then if isinstance(then, str) else tiny.rel_l2(answer, then) < 0.02


def test_the_dvc_files_give_their_records():
    for suffix in ("yaml", "lock"):
        shutil.copy(V1 / f"stages.{suffix}", f"dvc.{suffix}")
    assert len(committed_records()) == 13
    assert lock_agrees(committed_records())


def test_a_build_moves_the_records_out_of_an_old_dvc_yaml_and_loses_none(built):
    current = committed_records()
    shutil.rmtree("results/records")
    stages = yaml.safe_load(Path("dvc.yaml").read_text())
    for name, stage in stages["stages"].items():
        record = current[name].model_dump(mode="json") | {"format_version": 1}
        stage["meta"] = {"edgekiln": json.dumps(record)}
    Path("dvc.yaml").write_text(yaml.safe_dump(stages))
    shutil.rmtree(".edgekiln")
    assert built.snakemake().built == set()
    assert "format_version" not in Path("dvc.yaml").read_text() and committed_records().keys() == current.keys()
