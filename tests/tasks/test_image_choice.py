"""Task image-choice against stock transformers. Qwen3.5's weights are seeded."""

import json
from contextlib import chdir

import choosers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from projects import APP, contents
from safetensors.torch import save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

import edgekiln.host
from edgekiln.commands.main import main
from edgekiln.config.load import load_config
from edgekiln.errors import KilnError
from edgekiln.host.tasks.image_choice import ChoiceHost, prompt_text
from edgekiln.targets.coreml.program import BLOBS
from edgekiln.tasks.image_choice.delta_rule import delta_rule
from edgekiln.tasks.image_choice.entry import Choice
from edgekiln.tasks.samples.media import read_questions

QUESTION, OPTIONS = "w5 grüße w7", ["w1", "w2 w3", "日本", "w9"]
REPORT = "results/parity/app.json"


def ship(project, target, graphs):
    project.set("releases.app", {"target": target, "graphs": graphs})
    project.build(APP)
    with chdir(project.folder):
        return edgekiln.host.load(project / APP)


def difference(host, source, images):
    _, logits = choosers.stock_hidden_and_logits(source, images, QUESTION, OPTIONS)
    return np.abs(host.choose(images, QUESTION, OPTIONS) - logits.softmax(-1).numpy()).max()


@pytest.fixture(scope="module")
def smol_once(tmp_path_factory):
    project = choosers.project(tmp_path_factory.mktemp("smol"), "idefics3")
    ship(project, "coreml", ["vision", "text"])
    return project


@pytest.fixture
def smol(smol_once, tmp_path):
    return smol_once.copy(tmp_path)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return choosers.project(tmp_path_factory.mktemp("qwen"), "qwen3_5")


@pytest.mark.parametrize(
    ("target", "recipe", "limit"),
    [
        ("coreml", "fp16", 0.02),
        ("coreml", "fp32", 1e-4),
        ("onnx", "fp32", 1e-4),
        ("executorch", "fp32", 1e-4),
    ],
)
def test_qwen_with_one_and_two_images_of_different_shapes(qwen, target, recipe, limit):
    host = ship(qwen, target, {"vision": "fp32", "text": recipe})
    wide, tall = choosers.picture(7, (64, 32)), choosers.picture(8, (24, 72))
    found = [difference(host, qwen / "source", images) for images in ([wide], [tall, wide], [wide, tall] * 2)]
    print(target, recipe, found, qwen.json(REPORT)["metrics"])
    assert max(found) < limit
    assert host.decide([wide, tall] * 2, QUESTION, OPTIONS).tokens > 128  # Three chunks.
    with pytest.raises(KilnError, match="has 256 patches, and the largest budget is 160"):
        host.choose(choosers.picture(1, (64, 64)), QUESTION, OPTIONS)
    if target == "coreml":
        weights = sum(each.numel() for each in choosers.model("qwen3_5").model.visual.parameters())
        assert len(contents(qwen / APP / "vision_fp32.mlpackage" / BLOBS)) < 4 * 1.05 * weights


@given(st.integers(1, 200), st.floats(-6, 4), st.booleans())
def test_the_chunked_delta_rule_is_the_recurrence_also_in_fp16(length, log_decay, alike):
    generator = torch.Generator().manual_seed(length)
    q, k, v = torch.randn(3, 1, length, 2, 8, generator=generator)
    # Keys that are alike, fully written: the powers of the triangle then overflow.
    k = torch.nn.functional.normalize(k + 30 * alike, dim=-1)
    g, beta = -torch.rand(1, length, 2, generator=generator) * np.exp(log_decay), torch.full((1, length, 2), 0.98)
    expected = torch_recurrent_gated_delta_rule(q, k, v, g, beta)[0][0].transpose(0, 1) * 8**0.5
    given = [each[0].transpose(0, 1) for each in (q, k, v, g[..., None], beta[..., None])]
    assert (delta_rule(*given, 200) - expected).norm() < 1e-4 * expected.norm()
    with torch.autocast("cpu", torch.float16):
        assert (delta_rule(*given, 200) - expected).norm() < 0.02 * expected.norm()


def test_the_default_is_an_fp32_tower_and_fp16_text_and_the_report_has_each_bucket(smol):
    report, graphs = smol.json(REPORT), smol.json(f"{APP}/manifest.json")["graphs"]
    assert {name: graph["recipe"] for name, graph in graphs.items()} == {"vision": "fp32", "text": "fp16"}
    assert list(graphs["text"]["functions"]["L64"]["inputs"]) == ["hidden", "cos", "sin", "key_valid", "last_onehot"]
    assert (report["samples"], report["graphs"]["vision"]["samples"]) == (4, 4)
    assert report["graphs"]["text"]["functions"]["L64"]["metrics"].keys() > {"probability_diff", "choice_agreement"}
    assert report["graphs"]["vision"]["functions"]["L24"]["edges"] == 2
    assert report["graphs"]["vision"]["fp16_would_pass"] is True
    (blocker,) = report["graphs"]["vision"]["neural_engine"]["L24"]["blockers"]
    assert "patch_embedding, the model's own forward, model.vision_model.encoder" in blocker
    assert np.load(smol / APP / "host/text/embeddings.npy").dtype == np.float16


def test_alpha_grey_and_rotated_files_give_what_the_processor_gives(smol):
    host = edgekiln.host.load(APP)
    choosers.picture(1, (30, 20)).convert("RGBA").save("alpha.png")  # Opaque.
    choosers.picture(2, (30, 20), "L").save("grey.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    choosers.picture(3, (30, 20)).save("turned.jpg", exif=exif)
    for name in ("alpha.png", "grey.png", "turned.jpg"):
        for image in (name, Image.open(name)):
            hidden, _ = choosers.stock_hidden_and_logits("source", [image], QUESTION, OPTIONS)
            assert choosers.tiny.rel_l2(host.decide(image, QUESTION, OPTIONS).hidden, hidden) < 3e-3
    upright, as_stored = (
        host.decide(each, QUESTION, OPTIONS).hidden for each in ("turned.jpg", Image.open("turned.jpg"))
    )
    assert choosers.tiny.rel_l2(upright, as_stored) > 0.02


def test_an_image_is_encoded_once_and_warm_calls_every_function(smol, monkeypatch, capsys):
    host, calls = edgekiln.host.load(APP), []
    run = type(host.runner).run
    monkeypatch.setattr(type(host.runner), "run", lambda self, name, x: calls.append(name) or run(self, name, x))
    host.warm()
    for question in ("w1", "w2 w3"):
        host.choose(["data/1.png"], question, OPTIONS)
    assert calls == ["L16", "L24", "L64", "L16", "L64", "L64"]
    assert main(["run", "app", json.dumps({"images": ["data/1.png"], "text": "w1", "options": OPTIONS})]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["tokens"], printed["image_tokens"]) == (30, 4)


@pytest.mark.parametrize(
    ("image", "question", "options", "message"),
    [
        ("data/1.png", "w1 " * 60, OPTIONS, "89 tokens with its images, and the largest bucket is 64"),
        ("data/1.png", "w1", list("abcdefghijklmnopqrstuvwxyz!"), "27 options, and the readout has 26 rows"),
        ("data/1.png", "w1 <image>", OPTIONS, "holds <image>, which the model would take for a control token"),
        ("config.yaml", "w1", OPTIONS, "config.yaml: cannot be read as an image"),
        (Image.new("1", (9000, 9000)), "w1", OPTIONS, "over 64 million pixels"),
    ],
)
def test_what_does_not_fit_is_a_clear_error(smol, image, question, options, message):
    with pytest.raises(KilnError, match=message):
        edgekiln.host.load(APP).choose(image, question, options)


def test_a_readout_matrix_a_temperature_and_split_images(smol):
    readout = {"weight": torch.randn(3, 32, generator=torch.Generator().manual_seed(0)) / 4, "bias": torch.arange(3.0)}
    save_file(readout, "head.safetensors")
    split = {"do_image_splitting": True}
    smol.set("models.tiny.choice", {"readout": "head.safetensors", "temperature": 2, "processor": split})
    smol.write("data/evaluation.jsonl", '{"images": "1.png", "text": "w1", "options": ["w2", "w3"]}')
    host, image = ship(smol, "coreml", ["vision", "text"]), choosers.picture(9, (40, 30))
    hidden, _ = choosers.stock_hidden_and_logits("source", [image], QUESTION, OPTIONS[:3], **split)
    decision = host.decide(image, QUESTION, OPTIONS[:3])
    expected = ((readout["weight"] @ hidden + readout["bias"]) / 2).softmax(-1)
    np.testing.assert_allclose(decision.probabilities, expected, atol=2e-3)
    assert decision.image_tokens == 5 * 4
    with pytest.raises(KilnError, match="4 options, and the readout has 3 rows"):
        host.choose(image, QUESTION, OPTIONS)


def test_a_changed_image_is_measured_again_and_a_wrong_readout_fails(smol, monkeypatch):
    choosers.picture(30, (16, 16)).save("data/0.png")
    start = ChoiceHost.__init__

    def swapped(self, *arguments, **options):
        start(self, *arguments, **options)
        self._readout = self._readout[::-1]

    monkeypatch.setattr(ChoiceHost, "__init__", swapped)
    with pytest.raises(KilnError, match="the gate failed"):
        smol.build(APP)
    reasons = "\n".join(smol.json(REPORT)["reasons"])
    assert "L64 has probability_diff" in reasons
    assert "the whole has choice_agreement" in reasons


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("graphs.vision.buckets", [18], "multiples of 4"),
        ("graphs.text.buckets", [], "Add `buckets`"),
        ("graphs.text.buckets", [16], r"evaluation\.jsonl, line 1: The prompt has"),
        ("releases.app.graphs", ["text"], "Ship that too"),
        ("models.tiny.choice.template", "{question}", "needs {question} and {options}"),
        ("models.tiny.choice.labels", "A, B, Ω", "'Ω' is not a token of its own"),
        ("models.tiny.choice.processor", {"do_splitting": False}, "no setting do_splitting"),
        ("models.tiny.choice.readout", "data/1.png", r"data/1\.png: cannot be read"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(smol, key, value, message):
    smol.set(key, value)
    with pytest.raises(KilnError, match=message):
        load_config()
        smol.build(APP)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffImages;Text;Options;Reference\r\na b.png | c.png;Why?;yes|no;no\r\n"),
        ("a.tsv", "images\ttext\toptions\treference\n['a b.png', 'c.png']\tWhy?\t[\"yes\", \"no\"]\tno"),
        ("a.jsonl", '{"images": ["a b.png", "c.png"], "text": "Why?", "options": ["yes", "no"], "reference": "no"}'),
    ],
)
def test_questions_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    (sample,) = read_questions(tmp_path / name)
    assert (sample.text, sample.options, sample.reference) == ("Why?", ("yes", "no"), "no")
    assert sample.files == (tmp_path / "a b.png", tmp_path / "c.png")


def test_earlier_turns_and_switches_go_through_the_models_own_template(smol):
    processor = edgekiln.host.load(smol / APP).processor
    processor.chat_template = "{% for m in messages %}{{ m.role }}={{ m.content[-1].text }};{% endfor %}{{ brief }}"
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    asked = Choice(template="{question}{options}", system="w0", history=turns, template_options={"brief": False})
    assert prompt_text(processor, asked, 1, "w3", []) == "system=w0;user=w1;assistant=w2;user=w3;False"
    with pytest.raises(KilnError, match="no switch 'breif'"):
        prompt_text(processor, Choice(template_options={"breif": True}), 1, "w3", [])
