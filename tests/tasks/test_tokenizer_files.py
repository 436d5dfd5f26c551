"""Marian's SentencePiece files as a host gets them, against transformers' own tokenizer."""

import json

import generators
import sentencepiece
import transformers
from projects import APP
from zoo import catalogue

import edgekiln.host

TEXTS = ["the cat sat", "  two   spaces ", ">>fr<< the ﬁrst cat", "what 猫 is that", "that\tis\nthe hat"]


def test_a_marian_folder_is_released_with_its_own_tokenizer(tmp_path):
    project = generators.seq2seq_project(tmp_path, catalogue.language_model("marian"))
    lines = [
        "the first cat sat",
        "what is that hat",
        "two cats in spaces",
        "this is the first space",
        "that is what it is",
    ]
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines * 9), model_prefix="split", vocab_size=26)
    splitter = sentencepiece.SentencePieceProcessor("split.model")
    pieces = ["<unk>", "<pad>", "</s>", ">>fr<<", *sorted(splitter.id_to_piece(list(range(3, 26))))]
    pieces += [f"▁other{index}" for index in range(57 - len(pieces))]
    project.write("vocab.json", json.dumps({piece: index for index, piece in enumerate(pieces)}))
    for old in project.folder.glob("source/*token*"):
        old.unlink()
    stock = transformers.MarianTokenizer("split.model", "split.model", "vocab.json")
    stock.save_pretrained("source")
    project.write("data/calibration.txt", "the cat\nthat hat")
    project.write("data/evaluation.txt", "two cats\nthe first")
    project.set("releases.app", {"target": "coreml", "graphs": {"encoder": "fp32", "decoder": "fp32"}})
    project.set("graphs.encoder.buckets", [24])
    project.build(APP)
    host = edgekiln.host.load(APP)
    for text in TEXTS:
        assert host.prompt(text) == stock(text)["input_ids"], text
        assert host.text_of(host.prompt(text)) == stock.decode(host.prompt(text), skip_special_tokens=True), text
