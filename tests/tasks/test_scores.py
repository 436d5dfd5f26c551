"""Each task's `score`, against its field's library on the stock model's own answers."""

import json
from contextlib import chdir
from pathlib import Path

import every_task
import jiwer
import numpy as np
import pytest
import sacrebleu
import tiny
import torch
import transformers
import weeks
from hypothesis import given
from hypothesis import strategies as st
from projects import APP, Project
from scipy.stats import spearmanr
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import accuracy_score, f1_score

from edgekiln.errors import KilnError
from edgekiln.parity.outcomes import Outcomes
from edgekiln.release.history.rerun import outcomes_today
from edgekiln.tasks.scores import EXACT_MATCH, RANK_CORRELATION
from edgekiln.tasks.speech.error_rates import ONE_LESS_WER

TEXTS = tiny.texts(5, [3, 4, 5] * 6)
TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


def labelled(folder, model, labels, head="sequence-classification", texts=TEXTS):
    project = Project.tiny(folder, model)
    project.set("models.tiny", {"source": "source", "head": head, "evaluation": "data/evaluation.jsonl"})
    project.set("graphs.encoder_static.buckets", [16])
    weeks.write_rows(project, [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)])
    return project


def metrics(project, **settings):
    return project.ship("coreml", "encoder_static", "fp32", **settings)["metrics"]


def logits(model):
    return np.array([tiny.output(model, text) for text in TEXTS])


def test_a_classifier_by_name_or_index_in_any_file_and_its_gates(tmp_path):
    model, right = weeks.classifier(), np.arange(18) % 3
    with torch.no_grad():
        model.classifier.bias -= torch.tensor(logits(model).mean(0))
    chosen = logits(model).argmax(1)
    project = labelled(tmp_path, model, right.tolist())
    found = metrics(project)
    assert found["score"] == found["model_score"] == pytest.approx(accuracy_score(right, chosen))
    assert found["macro_f1"] == pytest.approx(f1_score(right, chosen, average="macro")) and len(set(chosen)) == 3

    spellings = [weeks.LABELS[n].upper() if row % 2 else f"{n}.0" for row, n in enumerate(right)]
    rows = "".join(f'"{text}";{label}\r\n' for text, label in zip(TEXTS, spellings, strict=True))
    project.write("data/excel.csv", f"\ufeffText;Label\r\n{rows}w1 w2;\r\n")
    project.set("models.tiny.evaluation", "data/excel.csv")
    report = project.ship("coreml", "encoder_static", "fp32", gates={"score": 0.9, "macro_f1": 0.01})
    assert report["metrics"]["score"] == found["score"] and len(report["reasons"]) == 1
    assert "below the limit of 0.9" in report["reasons"][0]

    project.write("data/excel.csv", "text,label\nw1,positive\nw2,positiv\n")
    with pytest.raises(KilnError, match=r"line 3: the model has no label 'positiv'\. .*positive"):
        project.build(APP)


def test_several_labels_at_once(tmp_path):
    model = weeks.classifier(problem_type="multi_label_classification")
    with torch.no_grad():
        model.classifier.bias -= torch.tensor(logits(model).mean(0))
    chosen = logits(model) > 0
    right = chosen ^ (np.arange(54).reshape(18, 3) % 7 == 0)
    given = [row.astype(int).tolist() if n % 2 else np.array(weeks.LABELS)[row].tolist() for n, row in enumerate(right)]
    found = metrics(labelled(tmp_path, model, given))
    assert found["score"] == pytest.approx(accuracy_score(right, chosen))
    assert found["macro_f1"] == pytest.approx(f1_score(right, chosen, average="macro"))


def test_a_regression(tmp_path):
    model, right = weeks.classifier(["value"], problem_type="regression"), [n % 5 / 2 for n in range(18)]
    project = labelled(tmp_path, model, right)
    assert metrics(project)["score"] == pytest.approx(spearmanr(logits(model)[:, 0], right).statistic, abs=1e-6)
    weeks.write_rows(project, [{"text": "w1", "label": "high"}])
    with pytest.raises(KilnError, match="its label is 'high', but the model gives a number"):
        project.build(APP)


def test_a_tagger_by_words_and_by_spans(tmp_path):
    model = tiny.model("bert", transformers.AutoModelForTokenClassification, id2label=dict(enumerate(TAGS)))
    texts = [text.replace("日本", "w1") for text in TEXTS]
    chosen = [[TAGS[n] for n in tiny.output(model, text)[1:-1].argmax(1)] for text in texts]
    right = [
        ["B-LOC" if tag != "O" else "O" for tag in tags] if n % 2 else ["B-PER"] + ["O"] * (len(tags) - 1)
        for n, tags in enumerate(chosen)
    ]
    expected = entity_f1(right, chosen)
    given = [" ".join(tags) if n % 3 else list(map(TAGS.index, tags)) for n, tags in enumerate(right)]
    project = labelled(tmp_path, model, given, "token-classification", texts)
    assert 0 < metrics(project)["score"] == pytest.approx(expected)

    def spans(text, tags):
        starts = np.cumsum([0, *(len(word) + 1 for word in text.split())]).tolist()
        return [[starts[n], starts[n + 1] - 1, tag[2:]] for n, tag in enumerate(tags) if tag != "O"]

    weeks.write_rows(project, [{"text": t, "label": spans(t, tags)} for t, tags in zip(texts, right, strict=True)])
    assert metrics(project)["score"] == pytest.approx(expected)
    weeks.write_rows(project, [{"text": "w1 w2", "label": "O"}])
    with pytest.raises(KilnError, match="has 2 words, but 1 tags"):
        project.build(APP)


def test_an_embedder_on_the_similarity_of_pairs(tmp_path):
    from sentence_transformers import SentenceTransformer

    project = Project.tiny(tmp_path, tiny.model("bert"))
    library = SentenceTransformer(str(project / "source"))
    library.save(str(project / "embedder"))
    project.set(
        "models.tiny", {"source": "embedder", "head": "sentence-embedding", "evaluation": "data/evaluation.jsonl"}
    )
    rows = [{"text": TEXTS[n], "pair": TEXTS[n - 1], "label": n % 4} for n in range(18)]
    weeks.write_rows(project, rows)
    similar = library.similarity_pairwise(*(library.encode([row[key] for row in rows]) for key in ("text", "pair")))
    assert metrics(project)["score"] == pytest.approx(spearmanr(similar, np.arange(18) % 4).statistic, abs=1e-6)


def test_a_label_that_nothing_scores_is_refused_or_named(tmp_path):
    project = labelled(tmp_path, tiny.model("bert"), ["a"] * 18, head=None)
    with pytest.raises(KilnError, match="has the field 'label', which this task does not read"):
        metrics(project)
    weeks.write_rows(project, [{"text": text, "reference": "a"} for text in TEXTS])
    metrics(project)
    assert "the labels of 18 samples are not used" in project.said


@pytest.mark.parametrize("task", ["own", "image-classifier", "whisper", "ctc", "causal-lm", "seq2seq", "image-choice"])
def test_a_shipped_version_that_is_run_again_gives_the_outcomes_that_its_gate_noted(tmp_path, task):
    project = every_task.labelled(tmp_path, task)
    project.build(APP)
    job, noted = project.job("results/comparisons/app.json"), project.json("results/comparisons/app.json")["candidate"]
    ((graph, outcomes),) = noted["outcomes"].items()
    assert outcomes["score"] == pytest.approx(noted["metrics"]["score"], abs=1e-5)
    files = job.inputs[f"source/{graph}"], job.inputs[f"samples/{graph}"]
    with chdir(project.folder):
        again = outcomes_today(Path(APP), graph, *files, job.params["graphs"][graph], Outcomes(**outcomes))
    assert json.loads(again.model_dump_json()) == outcomes
    if outcomes["metric"] == "chrF":
        answers, truths = ([each[key] for each in outcomes["samples"]] for key in ("answer", "truth"))
        assert outcomes["score"] == pytest.approx(sacrebleu.corpus_chrf(answers, [truths]).score)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=3))
def test_rank_correlation_is_spearmans(pairs):
    answers, truths = np.array(pairs, float).T
    expected = spearmanr(answers, truths).statistic if np.ptp(answers) and np.ptp(truths) else 0
    assert RANK_CORRELATION.grade(answers[:, None], truths[:, None]).figures["score"] == pytest.approx(
        expected, abs=1e-9
    )


def test_answers_and_transcripts():
    graded = EXACT_MATCH.grade(["The Eiffel Tower.", "in 1889", "Rome"], [["eiffel tower"], ["1889", "May"], ["Paris"]])
    assert graded.figures == pytest.approx({"score": 1 / 3, "answer_f1": (1 + 2 / 3) / 3})
    heard, said = ["the cat sat", "", "a b c"], ["the cat sat down", "hello", "a x"]
    assert ONE_LESS_WER.grade(heard, said).figures["score"] == pytest.approx(1 - jiwer.wer(said, heard))
