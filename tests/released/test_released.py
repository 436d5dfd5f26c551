"""What commit 9d4a35b stored for the tiny project. These files are never written again."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import tiny

import edgekiln.host
from edgekiln.calibration.decisions import Calibration
from edgekiln.host.manifest import Manifest
from edgekiln.parity.report import Measurement, Parity
from edgekiln.release.verify import verify
from edgekiln.store.dvc_files import committed_records, lock_agrees

V1 = Path(__file__).parent / "v1"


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
