"""Computes character and word error rates over all samples together."""

import math
from collections.abc import Sequence

import jiwer

from edgekiln.tasks.answers import Texts
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.scores import Graded, Scorer

# Models differ in whether they write case and punctuation, and transcripts in whether they have them.
_PLAIN = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces(), jiwer.Strip()])


def speech_metrics(samples: Sequence[Sample]) -> set[str]:
    return {"text_agreement", "cer_increase"} | ({"cer", "wer"} if any(each.reference for each in samples) else set())


def error_rates(texts: Sequence[Texts]) -> dict[str, float]:
    """Without transcripts the model's text stands in, which can only overstate `cer_increase`."""
    transcribed = any(each.truth for each in texts)
    truths = _PLAIN([(each.truth or "") if transcribed else each.model for each in texts])
    if not any(truths):
        return {"cer_increase": math.nan}
    artifact, model = _PLAIN([each.artifact for each in texts]), _PLAIN([each.model for each in texts])
    rates = {"cer": jiwer.cer(truths, artifact), "model_cer": jiwer.cer(truths, model)}
    increase = {"cer_increase": rates["cer"] - rates["model_cer"]}
    if any(each.sherpa is not None for each in texts):  # It takes no clip over 30 s.
        heard = _PLAIN([each.artifact if each.sherpa is None else each.sherpa for each in texts])
        increase["sherpa_cer_increase"] = jiwer.cer(truths, heard) - rates["model_cer"]
    words = {"wer": jiwer.wer(truths, artifact), "model_wer": jiwer.wer(truths, model)}
    return increase | rates | words if transcribed else increase


def _word_accuracy(answers: Sequence[str], truths: Sequence[str]) -> Graded:
    heard, said = _PLAIN(list(answers)), _PLAIN(list(truths))
    found = (jiwer.process_words(truth, answer) for truth, answer in zip(said, heard, strict=True))
    errors = [each.substitutions + each.deletions + each.insertions for each in found]
    words = sum(len(truth.split()) for truth in said)
    return Graded({"score": 1 - sum(errors) / max(words, 1)}, [-float(count) for count in errors])


ONE_LESS_WER = Scorer("1 - WER", _word_accuracy)
