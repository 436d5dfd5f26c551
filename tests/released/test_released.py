"""What each released version stored for tiny projects. These files are never written again."""

import json
import pkgutil
import shutil
from pathlib import Path

import owned
import pytest
import tiny

import edgekiln.host
from edgekiln.calibration.decisions import Calibration
from edgekiln.host.manifest import Manifest
from edgekiln.parity.report import Costs, Measurement, Parity
from edgekiln.release.verify import verify
from edgekiln.store.dvc_files import committed_records, lock_agrees
from edgekiln.weights.treatments import Decisions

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


@pytest.mark.parametrize(
    "name",
    [
        "config.generation:Ban",
        "config.load:load_config",
        "errors:KilnError",
        "host.audio:fbank",
        "host.audio:read_audio",
        "host.served:executorch_folder",
        "host.tensors:TensorHost",
        "host.tokens:write_tokens",
        "pipeline.workflow:RULES",
        "quantization.decisions:Decisions",
        "release.manifest:Manifest",
        "targets.coreml.executor:Executor",
        "tasks.code_predictor:Predictor",
        "tasks.ctc:FbankCtc",
        "tasks.own_model:Sample",
        "tasks.seq2seq:Seq2Seq",
        "tasks.task:Batch",
        "weights.provenance:Provenance",
    ],
)
def test_a_name_that_programs_import_is_still_there(name):
    assert pkgutil.resolve_name(f"edgekiln.{name}")


def test_the_rules_keep_their_names(project):
    released = """all backbone calibrate coreml_convert coreml_link costs decide describe dynamic_host executorch_lower
        export gate host layout measure merge onnx_convert onnx_link release report runner samples sensitivity trace
        trace_marker weights"""
    assert set(released.split()) <= {line.partition(" ")[0] for line in project.snakemake("-l").stdout.splitlines()}
