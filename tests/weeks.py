"""A classifier whose accuracy a test sets week by week, and the weekly example on a tiny model."""

import json
import runpy
import shutil

import tiny
import torch
import transformers
from projects import ROOT, Project
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

LABELS = ["negative", "neutral", "positive"]
CLASSIFIER = transformers.AutoModelForSequenceClassification


def classifier(labels=LABELS, **settings):
    return tiny.model("bert", CLASSIFIER, num_hidden_layers=1, id2label=dict(enumerate(labels)), **settings)


def rows(first=0, count=40):
    """Each text's label follows from its first word."""
    return [{"text": f"w{n % 40} w{40 + n // 40}", "label": LABELS[n % 40 % 3]} for n in range(first, first + count)]


def write_rows(project, given, name="data/evaluation.jsonl"):
    project.write(name, "".join(json.dumps(row) + "\n" for row in given))


def project(folder, **release):
    made = Project.tiny(folder, classifier())
    made.accepts_all = False
    write_rows(made, rows())
    keys = {"source": "source", "head": "sequence-classification", "evaluation": "data/evaluation.jsonl"}
    made.set("models.tiny", keys | {"checkpoints": "run/checkpoint-*"})
    made.set("graphs", {"encoder": {"model": "tiny", "max_length": 16}})
    made.set("releases", {"app": {"target": "onnx", "graphs": {"encoder": "fp32"}, "copy_to": "app"} | release})
    return made


def train(made, step, wrong=(), labels=LABELS):
    """Saves a checkpoint that errs on exactly the texts whose first word has one of the `wrong` numbers."""
    model = classifier(labels)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.ones_like(parameter) if name.endswith("LayerNorm.weight") else parameter * 0.01)
        attention = model.bert.encoder.layer[0].attention
        for layer in (attention.self.value, attention.output.dense, model.bert.pooler.dense, model.classifier):
            layer.weight.copy_(torch.eye(*layer.weight.shape))
        table = model.bert.embeddings.word_embeddings.weight
        for word in range(40):
            table[len(tiny.SPECIALS) + word, (word + (word in wrong)) % 3] += 1
        table[:, 8] += 0.3 + step / 1e4  # It keeps the noise of the other tokens small behind the norm.
    tiny.save_source(made / f"run/checkpoint-{step}", model)


def example(folder):
    made = Project(shutil.copytree(ROOT / "examples/weekly", folder))
    backend = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = [text for text, _ in runpy.run_path(str(made / "train.py"))["messages"]()]
    backend.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=tiny.SPECIALS))
    backend.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 0)])
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=backend.get_vocab_size(), pad_token_id=1, **sizes)
    transformers.BertModel(config).save_pretrained(made / "source")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")
    tokenizer.save_pretrained(made / "source")
    made.set("models.router.source", "source")
    made.set("models.router.revision", None)
    return made


def four_weeks(made, train_a_week, build):
    """Follows docs/weekly.md. `build` runs Snakemake, and gives what it printed."""

    def delivered():
        return made.command("inspect", "app/assets")

    for week in (1, 2):
        train_a_week()
        said = build()
        assert f"Delivered version {week} of android to app/assets." in said and " PASS " in said.splitlines()[-1]
        made.commit()
    first, second = json.loads(made.command("history", "android", "--json"))
    assert (first["version"], first["checkpoints"], second["checkpoints"]) == (1, ["checkpoint-8"], ["checkpoint-48"])
    assert first["metrics"]["score"] < second["metrics"]["score"]

    train_a_week()
    said = build(fails=True)
    assert "beyond chance" in said and "of 100 samples" in said and " STOPPED " in said.splitlines()[-1]
    assert "version 2 of android (the shipped one)" in delivered()

    made.command("rollback", "android")
    assert "version 1 of android (the shipped one)" in delivered()
    said = build()
    assert "A rollback is in force" in said and "ROLLED BACK" in said.splitlines()[-1]
    assert "version 1 of android" in delivered()

    made.command("rollback", "android", "--lift")
    train_a_week()
    assert "Delivered version 3 of android" in build()
    made.commit()
