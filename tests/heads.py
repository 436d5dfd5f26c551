"""A tiny project for each head that the client libraries run. Between them they have each kind of real tokenizer."""

import json
import random
from functools import partial
from pathlib import Path

import pictures
import scenes
import tiny
import torch
import transformers as tf
from projects import APP, Project
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from edgekiln.host.release.manifest import Manifest
from edgekiln.release.bundle import seal
from edgekiln.tasks.own_inputs import AWKWARD_TEXTS, PHRASES

WORDS = " ".join(PHRASES).split()
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=2 + seed % 3)) for seed in range(10)]
LONG = " ".join(WORDS * 2)
_LETTERS = list("abcdefghijklmnopqrstuvwxyz.,'東京é")
_PIECES = ["th", "an", "the", "and", "er", "on", "at"]
_SIZES = {"vocab_size": 280, "num_hidden_layers": 1}


def varied_texts(count, seed=0):
    """Mixes words with accents, other scripts, emoji, controls, special tokens and code points from anywhere."""
    draw = random.Random(seed)
    parts = [*WORDS, *" ".join(AWKWARD_TEXTS.values()).split(), "Ada Lovelace", "New York", "İstanbul", "ǅ", "ﬁn", "½"]
    parts += ["[SEP]", "<s>", "[MASK]", "<mask>", "\0", "\ufeff", "\u200b", "\ufffd", "𝒳", "ไทย", "हिन्दी", "x" * 120]

    def part():
        if draw.random() < 0.85:
            return draw.choice(parts)
        return chr(
            draw.choice([draw.randrange(32, 0x3000), draw.randrange(0x3000, 0xD800), draw.randrange(2**16, 2**17)])
        )

    def text():
        return "".join(part() + draw.choice([" "] * 6 + ["", "  ", "\n", "\xa0"]) for _ in range(draw.randint(1, 12)))

    return [text() for _ in range(count)]


def tokenizer(kind, **settings):
    if kind == "wordpiece":
        pieces = [*tiny.SPECIALS, *_LETTERS, *_PIECES, *(f"##{each}" for each in _LETTERS + _PIECES)]
        backend = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}))
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    elif kind == "bytes":
        merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("a", "n"), ("Ġ", "a"), ("e", "r")]
        pieces = [*tiny.SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.post_processor = processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 0), add_prefix_space=False)
    else:
        pieces = [*tiny.SPECIALS, "▁", *_LETTERS, *_PIECES, *(f"▁{each}" for each in _LETTERS + _PIECES)]
        backend = Tokenizer(models.Unigram([(piece, -1.0 - index / 100) for index, piece in enumerate(pieces)], 3))
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        frames = "[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]"
        backend.post_processor = processors.TemplateProcessing(*frames, [("[CLS]", 0), ("[SEP]", 2)])
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token"), tiny.SPECIALS, strict=True))
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=48, **names, **settings)


def _text_project(folder, auto, kind, *, pairs=False, options=None, **settings):
    tiny.model("bert", auto, **_SIZES, **settings).save_pretrained("source")
    tokenizer(kind, **options or {}).save_pretrained("source")
    return _with_samples(folder, pairs)


def _with_samples(folder, pairs=False):
    rows = [{"text": "the fog", "pair": text} if pairs else {"text": text} for text in TEXTS]
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Project.for_model(folder, "--samples", "texts.jsonl")


def _embedder(folder):
    torch.manual_seed(0)
    for each in (tiny.model("bert", **_SIZES), tokenizer("unigram")):
        each.save_pretrained("base")
    steps = [modules.Transformer("base", max_seq_length=40), modules.Pooling(32, "mean", include_prompt=False)]
    SentenceTransformer(modules=[*steps, modules.Normalize()], prompts={"query": "ask: "}).save("source")
    return _with_samples(folder)


def _image_classifier(folder):
    processor = tf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875)
    return pictures.project(folder, pictures.resnet(), processor)


def _labels(*names):
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


_CUTS_LEFT = {"truncation_side": "left", "split_special_tokens": True}
_classifier = partial(_text_project, auto=tf.AutoModelForSequenceClassification)
_tagger = partial(_text_project, auto=tf.AutoModelForTokenClassification, **_labels("O", "B-PER", "I-PER", "B-LOC"))
PROJECTS = {
    "classifier": partial(_classifier, kind="bytes", options=_CUTS_LEFT, **_labels("good", "bad", "grüße")),
    "reranker": partial(_classifier, kind="wordpiece", pairs=True, num_labels=1),
    "tagger": partial(_tagger, kind="wordpiece"),
    "tagger of bytes": partial(_tagger, kind="bytes", options=_CUTS_LEFT),
    "questions": partial(_text_project, auto=tf.AutoModelForQuestionAnswering, kind="unigram", pairs=True),
    "questions cut on the left": partial(
        _text_project, auto=tf.AutoModelForQuestionAnswering, kind="unigram", pairs=True, options=_CUTS_LEFT
    ),
    "embedder": _embedder,
    "masked words": partial(_text_project, auto=tf.AutoModelForMaskedLM, kind="bytes"),
    "hidden states": partial(_text_project, auto=tf.AutoModel, kind="unigram"),
    "image classifier": _image_classifier,
    "image encoder": lambda folder: pictures.project(folder, pictures.vit()),
    "image boxes": partial(scenes.project, kind="detr"),
    "image boxes with suppression": partial(scenes.own_project, kind="grid"),
    "image mask": partial(scenes.project, kind="segformer"),
    "image and text": partial(scenes.project, kind="clip"),
}


def released(folder, head, target, recipe="fp32", **settings):
    """Gives the project, with its release `app` built."""
    project = PROJECTS[head](folder)
    project.graph = next(iter(project.settings()["graphs"]))
    graphs = ["vision", "text"] if head == "image and text" else [project.graph]
    report = project.ship(target, None, None, graphs=dict.fromkeys(graphs, recipe), **settings)
    assert not report["reasons"], report["reasons"]
    return project


def resealed(edit, folder=APP):
    """Changes a release as a careless tool might, so that its hashes agree and only the vectors can tell."""
    manifest = Manifest.of(Path(folder))
    edit(Path(folder, next(iter(manifest.graphs.values())).host))
    seal(Path(folder), **manifest.model_dump(exclude={"files"}))


def swap_labels(host):
    settings = json.loads((host / "host.json").read_text())
    (host / "host.json").write_text(json.dumps(settings | {"labels": settings["labels"][::-1]}))


def other_tokenizer(host):
    tokenizer("unigram").backend_tokenizer.save(str(host / "tokenizer.json"))


def with_another_mean(project, target, recipe="fp32"):
    """Builds the image release again from a processor with another mean, and puts the first's vectors back."""
    vectors, path = Path(APP, "vectors.json").read_bytes(), Path("source/preprocessor_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0.2, 0.5, 0.8]}))
    project.ship(target, project.graph, recipe)
    resealed(lambda host: Path(APP, "vectors.json").write_bytes(vectors))
