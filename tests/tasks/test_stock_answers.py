"""Settings of published models that change the final answer, against the library's own way to it."""

import json
import re
import unicodedata
from datetime import datetime
from pathlib import Path

import generators
import language_models as lm
import numpy as np
import pictures
import pytest
import speech
import tiny
import transformers as tf
from PIL import Image
from projects import APP, Project, contents

import edgekiln.host
from edgekiln.errors import KilnError
from edgekiln.host.audio import read_audio
from edgekiln.host.images import read_image
from edgekiln.host.tasks import text_encoder as encoder

TEXT = "w4 w5 grüße w9"


def passed(project, target="onnx", graph="encoder_static", **settings):
    assert project.ship(target, graph, "fp32", **settings)["reasons"] == []
    return edgekiln.host.load(APP)


def test_a_regression_head_gives_its_value_and_the_gate_sees_another_reading(tmp_path, monkeypatch):
    model = tiny.model("bert", tf.AutoModelForSequenceClassification, num_labels=1, problem_type="regression")
    model.classifier.bias.data += 3
    project = Project.tiny(tmp_path, model)
    project.set("models.tiny.head", "sequence-classification")
    (expected,) = tf.pipeline("text-classification", "source")(TEXT)
    assert passed(project).labels(TEXT) == [expected | {"score": pytest.approx(expected["score"], rel=1e-5)}]
    assert expected["score"] > 1

    monkeypatch.setitem(encoder._SCORINGS, "none", encoder._sigmoid)
    project.write("data/evaluation.txt", "\n".join(tiny.texts(9)))
    assert project.ship("onnx", "encoder_static", "fp32")["verdict"] == "fail"


def test_a_tokenizer_that_splits_special_tokens(project):
    tf.AutoTokenizer.from_pretrained("source", split_special_tokens=True).save_pretrained("source")
    ids = tf.AutoTokenizer.from_pretrained("source")("w1 [SEP] w2")["input_ids"]
    assert passed(project).tokenize("w1 [SEP] w2").ids == ids and len(ids) == 7


def test_phonemes_keep_their_spaces(tmp_path):
    project, names = speech.project_with(tmp_path, task="ctc", source="source"), ["<pad>", "t", "s", "ts", "ng"]
    project.write("source/vocab.json", json.dumps({name: index for index, name in enumerate(names)}))
    tokenizer = tf.Wav2Vec2PhonemeCTCTokenizer("source/vocab.json", do_phonemize=False)
    model = speech.wav2vec2(vocab_size=len(names), pad_token_id=0)
    for each in (model, tokenizer):
        each.save_pretrained("source")
    host, clip = passed(project, graph="asr", gates={"cer": 99}), "data/evaluation/2.wav"
    given = tf.Wav2Vec2FeatureExtractor()(read_audio(clip, 16_000), sampling_rate=16_000, return_tensors="pt")
    (expected,) = tokenizer.batch_decode(model(given.input_values).logits.argmax(-1))
    assert host.transcribe(clip) == expected and " " in expected
    with pytest.raises(KilnError, match="gated up to 30 s"):
        host.transcribe_samples(np.zeros(31 * 16_000, np.float32))


def test_a_chat_templates_date_is_that_of_the_call_and_is_in_no_file(tmp_path):
    project = lm.project(tmp_path, lm.model(num_hidden_layers=1))
    project.write("source/chat_template.jinja", "{{ strftime_now('%Y %b') }}" + lm.TEMPLATE)
    host, messages = passed(project, graph="decoder"), [{"role": "user", "content": "Hi"}]
    expected = tf.AutoTokenizer.from_pretrained("source").apply_chat_template(messages, add_generation_prompt=True)
    assert host.prompt("Hi") == host.prompt(messages) == expected["input_ids"]
    assert not any(datetime.now().strftime("%Y %b").encode() in content for content in contents(APP).values())


def test_longrope_is_refused_with_the_cache_length_that_works(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    original = {"original_max_position_embeddings": 64}
    model = lm.model("phi3", num_hidden_layers=1, rope_parameters=rope | original, **original)
    project = lm.project(tmp_path, model)
    with pytest.raises(KilnError, match="Lower `cache_length` to 64"):
        project.ship("onnx", "decoder", "fp32")
    project.set("graphs.decoder.cache_length", 64)
    messages = [{"role": "user", "content": "Hi"}]
    assert passed(project, graph="decoder").generate(messages, 8) == lm.generated(model, messages, 8)


def test_m2m100_whose_decoder_starts_with_the_token_that_has_no_position(tmp_path):
    ids = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1, "decoder_start_token_id": 1, "vocab_size": 57}
    model = tiny.randomise(tf.M2M100ForConditionalGeneration(tf.M2M100Config(**generators.SEQ2SEQ["bart"], **ids)))
    project = generators.seq2seq_project(tmp_path, model)
    host = passed(project, "coreml", graphs={"encoder": "fp32", "decoder": "fp32"})
    tokens = model.generate(**tiny.tokenizer()(TEXT, return_tensors="pt"), max_new_tokens=6, do_sample=False)
    assert host.generate(TEXT, 6) == tiny.tokenizer().decode([t for t in tokens[0, 1:] if t != 2], True)


def test_block_sparse_attention_is_refused_for_what_it_is(tmp_path):
    project = Project.tiny(tmp_path, tiny.model("big_bird", sep_token_id=2))
    with pytest.raises(KilnError, match=r"block_sparse.*original_full"):
        project.ship("onnx", "encoder_static", "fp32")


# With this tokenizer, ExecuTorch's crashes in a process that has run the rest of the suite, and in no fresh one.
@pytest.mark.parametrize(
    ("target", "runtime"), [("onnx", "genai"), pytest.param("executorch", "llm-runner", marks=pytest.mark.real)]
)
def test_a_llama_tokenizer_in_a_runtime_gives_the_librarys_ids_and_spaces(tmp_path, target, runtime):
    """It adds a first token, marks spaces with Metaspace, has a decoder that strips, and has no chat template."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *"▁aehnot", "▁t", "▁th", "▁the", "▁a"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "a")]
    tokenizer = tf.LlamaTokenizer(vocab={name: i for i, name in enumerate(names)}, merges=merges, add_bos_token=True)
    model = lm.model(num_hidden_layers=1, vocab_size=len(names), tie_word_embeddings=False)
    model.lm_head.weight.data[:-2] = 0  # So that it writes whole words.
    model.lm_head.weight.data[-1] = -model.lm_head.weight.data[-2]
    project = lm.project(tmp_path, model)
    for file in (*Path("source").glob("tokenizer*"), Path("source/chat_template.jinja")):
        file.unlink()
    tokenizer.save_pretrained("source")
    project.set("models.tiny.generation.chat", False)
    host = passed(project, target, "decoder", runtime=runtime)

    given = tokenizer("the a</s>the é", return_tensors="pt")
    own, ids = host.runner.loop.tokenizer, given["input_ids"][0].tolist()
    assert own.prompt("<s> the a</s>the é", None) == ids and ids[0] == 1
    new = model.generate(**given, max_new_tokens=4, do_sample=False)[0, len(ids) :].tolist()
    assert own.text_of(new).lstrip() == host.generate("the a</s>the é", 4) == tokenizer.decode(new)
    assert tokenizer.decode(new).count(" ") == 3 and '"<s> "' in Path(APP, "README.md").read_text()


@pytest.mark.parametrize(
    ("target", "runtime"), [("onnx", "genai"), pytest.param("executorch", "llm-runner", marks=pytest.mark.real)]
)
def test_a_tokenizer_that_composes_accents_as_qwens_does_is_taken_by_a_runtime(tmp_path, target, runtime):
    project = lm.project(tmp_path, lm.model(num_hidden_layers=1))
    content = project.json("source/tokenizer.json") | {"normalizer": {"type": "NFC"}}
    project.write("source/tokenizer.json", json.dumps(content))
    own = passed(project, target, "decoder", runtime=runtime).runner.loop.tokenizer
    assert own.prompt("Café 안녕", None) == tf.AutoTokenizer.from_pretrained("source").encode("Cafe\u0301 안녕")
    assert "form NFC" in Path(APP, "README.md").read_text()


def test_image_folders_match_their_labels_in_any_spelling_or_are_refused(tmp_path):
    folders = ["Cat", "golden_retriever", unicodedata.normalize("NFD", "café")]
    model = pictures.resnet(["cat", "Golden Retriever", "café"])
    project = pictures.project(tmp_path, model, samples=pictures.photos(folders, 9))
    project.set("models.source.evaluation", "more")
    Path("photos").rename("more")
    for index, file in enumerate(files := sorted(Path("more").rglob("*.jpg"))):
        Image.open(file).rotate(10 + index).save(file)
    best = [each[0]["label"] for each in tf.pipeline("image-classification", "source")(list(map(str, files)))]
    right = np.mean(
        [model.config.id2label[folders.index(f.parent.name)] == b for f, b in zip(files, best, strict=True)]
    )
    assert project.ship("onnx", "encoder", "fp32")["metrics"]["score"] == pytest.approx(right) != 0

    project.set("models.source.labels", ["Cat", "dog", "café"])
    with pytest.raises(KilnError, match="has no label 'golden_retriever'"):
        project.ship("onnx", "encoder", "fp32")


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff"])
def test_a_16_bit_picture_is_the_one_that_a_viewer_shows(name):
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(levels * 257).save(name)
    assert (np.asarray(read_image(name)) == levels[..., None]).all()


def test_a_drawing_on_a_transparent_ground_lies_on_white():
    drawing = np.zeros((8, 8, 4), np.uint8)
    drawing[3, :, 3] = 255
    Image.fromarray(drawing).save("black.png")
    assert (np.asarray(read_image("black.png")) == 255 - drawing[..., 3:]).all()
    drawing[..., :3] = 255
    Image.fromarray(drawing).save("white.png")
    with pytest.raises(KilnError, match="white on a transparent ground"):
        read_image("white.png")


def test_a_checkpoint_that_lacks_the_head_is_named_once(project):
    project.train(1)
    project.set(
        "models.tiny", {"source": "source", "head": "token-classification", "checkpoints": "checkpoints/step_1.pt"}
    )
    said = project.snakemake(fails=True).stdout
    assert re.search(r"step_1\.pt: has no .*classifier", said)
    assert said.count("has no ") == 1 and "results/weights" not in said.splitlines()[-1]
