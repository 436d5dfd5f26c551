"""The Kotlin library, against the Python host."""

import json
import shutil
from pathlib import Path

import heads
import jvm
import numpy as np
import pytest
from choosers import picture
from PIL import Image
from projects import APP, Project

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.vectors import Input
from edgekiln.release.clients import kotlin
from edgekiln.tasks.text_encoder import exported

pytestmark = jvm.needed


def printed(project, *arguments):
    return [json.loads(line) | {"executed_by": ""} for line in project.command("run", "app", *arguments).splitlines()]


def write_inputs(head):
    if head.startswith("image"):
        Path("inputs").mkdir()
        for index, mode in enumerate(["RGB", "L", "RGBA", "P"]):
            picture(index, (31 + 50 * index, 77)).convert(mode).save(f"inputs/{index}.png")
        return "inputs"
    texts = [text[:12] for text in heads.varied_texts(25) if text[:12].strip()] + [heads.LONG] * head.startswith(
        ("qu", "tag")
    )
    rows = [
        {"text": "the", "pair": text} if head.startswith(("reranker", "questions")) else {"text": text}
        for text in texts
    ]
    Path("inputs.jsonl").write_text("\n".join(json.dumps(row).replace("\\u0000", "") for row in rows))
    return "inputs.jsonl"


@pytest.mark.filterwarnings("ignore::edgekiln.host.functions.TruncatedInput")
@pytest.mark.parametrize("head", heads.PROJECTS)
def test_each_head_passes_the_gate_and_prints_what_the_host_prints(tmp_path, head):
    project = heads.released(tmp_path, head, "onnx", clients=["kotlin"])
    assert "the Kotlin library gave the host's answers on" in project.said + Path(APP, "parity.json").read_text()
    inputs = write_inputs(head)
    asked = ["--inputs", inputs, *["--label", "a cat", "--label", "grüße"] * (head == "image and text")]
    jvm.assert_alike(printed(project, *asked, "--client", "kotlin"), printed(project, *asked))


def test_swapped_labels_and_another_tokenizer_fail_the_self_test(tmp_path):
    project = heads.released(tmp_path, "classifier", "onnx")
    assert "test vectors hold, run by edgekiln's Kotlin" in project.command("verify", "app", "--client", "kotlin")
    for name, edit, problem in (("a", heads.swap_labels, "it answers"), ("b", heads.other_tokenizer, "ids differ")):
        heads.resealed(edit, shutil.copytree(APP, name))
        for client in ([], ["--client", "kotlin"]):
            assert problem in project.command("verify", name, *client, fails=True)
    heads.swap_labels(Path(APP, "host", project.graph))
    assert "is not the file that passed" in project.command("run", "app", "a", "--client", "kotlin", fails=True)


def test_a_changed_mean_fails_the_self_test(tmp_path):
    project = heads.released(tmp_path, "image classifier", "onnx")
    heads.with_another_mean(project, "onnx")
    for client in ([], ["--client", "kotlin"]):
        assert "its logits is off by" in project.command("verify", "app", *client, fails=True)


def test_every_filter_and_orientation_gives_pillows_pixels(tmp_path):
    project = heads.released(tmp_path, "image encoder", "onnx")
    for turn in range(1, 9):
        tags = Image.Exif()
        tags[0x0112] = turn
        picture(0, (48, 32)).convert("L").save(f"{turn}.jpg", exif=tags, quality=100)
    picture(1, (211, 13)).save("wide.png")
    for resample in range(7):
        path = Path(APP, "host", project.graph, "host.json")
        changed = json.dumps(json.loads(path.read_text()) | {"resample": resample})
        heads.resealed(lambda host, path=path, changed=changed: path.write_text(changed))
        files = ["wide.png"] + [f"{turn}.jpg" for turn in range(1, 9)] * (resample == 2)
        found = kotlin.answers(Path(APP), None, [Input(text=file) for file in files])
        for file, answer in zip(files, found, strict=True):
            limit = 1e-4 if file == "wide.png" else 0.02  # Two JPEG decoders differ a little.
            np.testing.assert_allclose(answer["embedding"], edgekiln.host.load(APP).encode(file), atol=limit)


def test_a_library_that_differs_from_the_host_fails_the_gate(tmp_path, monkeypatch):

    monkeypatch.setattr(exported, "frames_of", lambda *_, **__: [[(-1, 0), (2, 0)]])  # The host does not read them.
    project = Project.tiny(tmp_path)
    reasons = project.ship("onnx", "encoder_static", "fp32", clients=["kotlin"])["reasons"]
    assert "the Kotlin library differs from the host: plain: its token ids differ" in reasons
    assert not Path(APP).exists()


def test_an_app_opens_assets_shares_one_release_between_threads_and_closes_it(tmp_path):
    heads.released(tmp_path, "classifier", "onnx")
    readme = Path(APP, "README.md").read_text()
    three_lines, bare = jvm.code_in(readme, "kotlin")
    program = Path(__file__).with_name("App.kt").read_text().replace("// THE THREE LINES", three_lines)
    said = jvm.run(jvm.compile_kotlin({"App.kt": program, "Bare.kt": f"package bare\n{bare}"}), "AppKt", APP, "cache")
    assert said.split() == [edgekiln.host.load(APP).labels("the fog")[0]["label"], "RefusedInput", "ReleaseClosed"]


@pytest.mark.parametrize(("target", "problem"), [("coreml", "opens releases for onnx"), ("onnx", "runs the tasks")])
def test_a_release_that_the_library_cannot_open_is_refused_in_the_config(tmp_path, target, problem):
    project = Project.tiny(tmp_path)
    project.set("models.tiny.task", "causal-lm")
    project.set("graphs.encoder_static.part", "decoder")
    with pytest.raises((KilnError, SystemExit)) as raised:
        project.ship(target, "encoder_static", "fp32", clients=["kotlin"])
    assert problem in str(raised.value)
