"""The Swift package on Linux. Its calls of Core ML must be, byte for byte, calls that the Python host has made."""

import base64
import json
import shutil
import subprocess
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import heads
import numpy as np
import pytest
from choosers import picture
from PIL import Image
from projects import APP, ROOT

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.release.checksums import sha256
from edgekiln.host.replay import replay
from edgekiln.host.vectors import Vectors

pytestmark = pytest.mark.real
PACKAGE, SWIFT = ROOT / "clients/swift", ROOT / "tests/real/swift.sh"


@pytest.fixture(scope="module", autouse=True)
def driver():
    subprocess.run([SWIFT, "swift", "build", "-Xswiftc", "-warnings-as-errors"], cwd=PACKAGE, check=True)


class Recording:
    """Stands in for Apple's frameworks and for swift-transformers."""

    def __init__(self, folder):
        self.folder, self.calls = Path(folder).absolute(), {}
        self.host = host = edgekiln.host.load(folder)
        for runner in (host.runner, *([host.vision.runner] if hasattr(host, "vision") else [])):
            runner.run = partial(self._recorded, runner.run)
        ((graph, vectors),) = Vectors.of(self.folder).graphs.items()
        list(replay(host, vectors, self.folder / "golden" / graph))

    def _recorded(self, run, function, inputs):
        outputs = self.calls[_key(function, {name: x.tobytes() for name, x in inputs.items()})] = run(function, inputs)
        return outputs

    def drive(self, calls=()):
        """Runs the self-test and then each call. Gives the calls' results, or else the error."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        waiting, results = [*calls, None], []
        with subprocess.Popen([SWIFT, PACKAGE / ".build/debug/Driver", self.folder], **pipes) as process:
            for line in process.stdout:
                request = json.loads(line)
                results += [request["answer"]] if request["kind"] == "next" else []
                reply = waiting.pop(0) if request["kind"] == "next" else self.reply(**request)
                process.stdin.write(json.dumps(reply).encode() + b"\n")
                process.stdin.flush()
            error = process.stderr.read().decode()
        return error if process.returncode else results[1:]

    def reply(self, kind, text=None, id=None, inputs=None):
        if kind == "run":
            outputs = self.calls[_key(text, {name: base64.b64decode(x["data"]) for name, x in inputs.items()})]
            return {name: {"values": x.ravel().tolist(), "shape": x.shape} for name, x in outputs.items()}
        if kind == "picture":
            with Image.open(text) as image:
                rgba, turn = base64.b64encode(image.convert("RGBA").tobytes()), image.getexif().get(0x0112, 1)
                return {"width": image.width, "height": image.height, "rgba": rgba.decode(), "orientation": turn}
        return {
            "sha256": lambda: sha256(Path(text)),
            "ids": lambda: self.host.tokenizer.encode(text, add_special_tokens=False).ids,
            "token": lambda: self.host.tokenizer.id_to_token(id),
            "unknown": lambda: self.host.tokenizer.token_to_id("[UNK]"),
        }[kind]()


def _key(function, inputs):
    return function, *sorted(inputs.items())


def calls_for(head):
    if head.startswith("image"):
        for turn in range(1, 9):
            tags = Image.Exif()
            tags[0x0112] = turn
            picture(turn, (30 + 20 * turn, 70)).save(f"{turn}.jpg", exif=tags)
        method = {"boxes": "detect", "mask": "segment", "encoder": None}.get(head.split()[1], "classify")
        labels = ["a cat", "grüße"] * (head == "image and text")
        return [[method, str(Path(f"{turn}.jpg").absolute()), *labels] for turn in range(1, 9) if method]
    texts = [*heads.TEXTS, "Café 東京, the fog", "  the\tfog ", heads.LONG]
    method = {"reranker": "score", "questions": "answer", "embedder": "encode_query", "hidden states": "encode"}
    method = method.get(head.removesuffix(" cut on the left"), "labels")
    if head.startswith("tagger"):
        return [[method, text] for method in ("labels", "entities") for text in texts]
    return [[method, "the fog", text] if method in ("score", "answer") else [method, text] for text in texts]


@pytest.mark.parametrize("head", heads.PROJECTS)
def test_each_head_passes_its_self_test_and_gives_the_hosts_answers(tmp_path, head):
    heads.released(tmp_path, head, "coreml", "fp32" if head == "masked words" else "fp16")
    recording, expected = Recording(APP), {}
    for method, first, *others in calls_for(head):
        with warnings.catch_warnings(action="ignore"), suppress(KilnError):
            found = getattr(recording.host, method)(first, *([others] if others and method != "answer" else others))
            expected[method, first, *others] = found
    results = recording.drive(list(expected))
    assert not isinstance(results, str), results
    for rows, found in zip(results, expected.values(), strict=True):
        if isinstance(found, str):
            assert rows[0][0].strip() == found.strip()
        elif "boxes" in head:
            assert [row[0] for row in rows] == [each["label"] for each in found]
            numbers = [[each["score"], *each["box"]] for each in found]
            np.testing.assert_allclose(np.array([row[1:] for row in rows], float), numbers, atol=1e-3)
        elif isinstance(found, list):
            expected_rows = [(each["label"] or "", each.get("text", "").strip()) for each in found]
            assert [(row[0], row[2].strip()) for row in rows] == expected_rows
            np.testing.assert_allclose([float(row[1]) for row in rows], [x.get("score", 0) for x in found], atol=1e-5)
        else:
            np.testing.assert_allclose(np.array(rows[0], float), found.ravel(), atol=1e-5)


def test_a_graph_that_looks_tokens_up_itself(tmp_path):
    project = heads.PROJECTS["reranker"](tmp_path)
    graph = next(iter(project.settings()["graphs"]))
    project.set(f"graphs.{graph}.embedding", "graph")
    project.ship("coreml", graph, "fp16")
    assert Recording(APP).drive() == []


def test_swapped_labels_another_tokenizer_and_a_damaged_file_are_found(tmp_path):
    project = heads.released(tmp_path, "classifier", "coreml", "fp16")
    for name, edit, problem in (("a", heads.swap_labels, "it answers"), ("b", heads.other_tokenizer, "ids differ")):
        heads.resealed(edit, shutil.copytree(APP, name))
        assert problem in Recording(name).drive()
    recording = Recording(APP)
    heads.swap_labels(Path(APP, "host", project.graph))
    assert "is not the file that passed the gate" in recording.drive()


def test_a_changed_mean_fails_the_self_test(tmp_path):
    project = heads.released(tmp_path, "image classifier", "coreml", "fp16")
    heads.with_another_mean(project, "coreml", "fp16")
    assert "its logits is off by" in Recording(APP).drive()


def test_the_sources_are_formatted_and_the_adapters_parse():
    subprocess.run([SWIFT, "swift-format", "lint", "--strict", "-r", "Sources", "Tests"], cwd=PACKAGE, check=True)
    for adapter in PACKAGE.glob("Sources/EdgeKiln/Apple/*.swift"):
        Path("adapter.swift").write_text(adapter.read_text().replace("#if canImport(CoreML)", "#if true"))
        subprocess.run([SWIFT, "swiftc", "-parse", "adapter.swift"], check=True)
