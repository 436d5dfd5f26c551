"""Implements task `ctc`: speech to text, in the two forms that sherpa-onnx loads."""

import json
import logging
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import nn

from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.part import Part
from edgekiln.host.audio import SpeechFile, model_inputs, read_audio
from edgekiln.host.files import HOST_FILE, TOKENS
from edgekiln.host.runner import DYNAMIC
from edgekiln.host.tokens import check_count, greedy_text, read_tokens, tidy, write_tokens
from edgekiln.host.vectors import Input
from edgekiln.tasks import stock
from edgekiln.tasks.answers import Answer, Texts
from edgekiln.tasks.own_inputs import save_sound, sound
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.media import read_clips
from edgekiln.tasks.scores import Scorer
from edgekiln.tasks.span import Span
from edgekiln.tasks.speech.error_rates import ONE_LESS_WER, error_rates, speech_metrics
from edgekiln.tasks.task import Batch, Task, Trial
from edgekiln.weights.layout import Layout
from edgekiln.weights.tensor_file import Weights

log = logging.getLogger(__name__)

_ANY_LENGTH = "config.yaml: a CTC model takes any length. Remove `buckets` and `max_length`, and use `target: onnx`."
_TOKENS_FILE = "config.yaml: the file under `tokens`"
_GOLDEN_SECONDS, _USUAL_SECONDS = 3, 30
_END = "</s>"  # sherpa-onnx leaves this token out of a text.
_TRAINING_ONLY = "masked_spec_embed"  # Some weights have this tensor, and some lack it.


class Ctc(Task):
    features: Literal["fbank", "waveform"]
    sample_rate = 16_000
    feature_dim = 80

    @abstractmethod
    def outputs(self, model: nn.Module, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """Gives the outputs by the names that sherpa-onnx knows. The first is the scores, [batch, frames, tokens]."""

    def metadata(self) -> dict[str, str]:
        return {}

    @cached_property
    def tokens(self) -> list[str]:
        if not (self.source / TOKENS).exists():
            raise KilnError("config.yaml: a CTC model needs its tokens.txt. Name it under `tokens`.")
        return read_tokens(self.source / TOKENS)

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        raise KilnError(_ANY_LENGTH)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        inputs = self._inputs(np.random.default_rng(0).uniform(-1, 1, (2, self.sample_rate)).astype(np.float32))
        axes = {name: ("batch", "length")[: example.ndim] for name, example in inputs.items()}
        with torch.inference_mode():
            scored = self._scores(model.eval(), inputs).shape[-1]
        check_count(_TOKENS_FILE, self.tokens, scored)
        return Part(
            partial(self.outputs, model), inputs, axes=axes, metadata={"vocab_size": str(scored)} | self.metadata()
        )

    def samples(self, path: Path) -> list[Sample]:
        clips = read_clips(path, self.ignored_fields)
        if absent := next((clip for clip in clips if not (clip.audio and clip.audio.is_file())), None):
            raise KilnError(
                f"{absent.place}: {absent.audio} is not a file. A relative path starts at the manifest's folder."
            )
        return clips

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        return (Batch(partial(self._scores, inputs=self._inputs(self._read(sample)[None]))) for sample in samples)

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        clips = [self._read(sample) for sample in samples]
        for sample, clip in zip(samples, clips, strict=True):
            reference, run = partial(self._transcribe, clip), partial(_transcribe, clip=clip)
            yield Trial(sample.name, DYNAMIC, reference, run, truth=sample.reference, identity=sample.name)
        if not clips:
            return
        speech, rate = np.concatenate(clips), self.sample_rate
        edges = {
            "half a second": np.resize(speech, (1, rate // 2)),
            f"{_GOLDEN_SECONDS} seconds": np.resize(speech, (1, _GOLDEN_SECONDS * rate)),
            "longer than any clip": np.resize(speech, (1, self._longest_seconds(clips) * rate + 1)),
            "a batch of 3": np.resize(speech, (3, rate + 7)),
        }
        for name, batch in edges.items():
            golden = batch.shape == (1, _GOLDEN_SECONDS * rate)
            yield Trial(name, DYNAMIC, partial(self._reference, batch), partial(_scores, clips=batch), True, golden)

    def dynamic_trials(
        self, samples: Sequence[Sample], lengths: Sequence[int], limit: int | None, *, truncate: bool
    ) -> Iterator[Trial]:
        if limit:
            raise KilnError(_ANY_LENGTH)
        if samples and not any(sample.reference for sample in samples):
            log.warning("%s: has no transcripts, so the model's own error rate is not judged.", samples[0].file)
        return self.trials(samples, lengths, truncate=truncate)

    def golden_trials(self, span: Span, folder: Path) -> list[Trial]:
        clips = sound(_GOLDEN_SECONDS * self.sample_rate, self.sample_rate)[None]
        return [Trial("a hum", DYNAMIC, partial(self._reference, clips), partial(_scores, clips=clips))]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        save_sound(folder / "hum.wav", 1, self.sample_rate)
        return {"a hum": Input(file="hum.wav")}

    def tried_lengths(self, samples: Sequence[Sample], span: Span) -> dict[str, int]:
        return {"seconds": self._longest_seconds(map(self._read, samples))}

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return speech_metrics(samples)

    @property
    def scorer(self) -> Scorer:
        return ONE_LESS_WER

    def text_metrics(self, texts: Sequence[Texts]) -> dict[str, float]:
        return error_rates(texts)

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        write_tokens(folder / TOKENS, self.tokens)
        self._settings.save(folder / HOST_FILE)

    @property
    def _settings(self) -> SpeechFile:
        return SpeechFile(
            host="ctc", features=self.features, sample_rate=self.sample_rate, feature_dim=self.feature_dim
        )

    def _longest_seconds(self, clips: Iterable[np.ndarray]) -> int:
        return max(_USUAL_SECONDS, *(len(clip) // self.sample_rate + 1 for clip in clips))

    def _text_of(self, best: list[int]) -> str:
        """Reads the best token of each frame. A model of the user's own has no library for that but sherpa-onnx."""
        return greedy_text(best, self.tokens)

    def _read(self, sample: Sample) -> np.ndarray:
        return read_audio(str(sample.audio), self.sample_rate)

    def _inputs(self, clips: np.ndarray) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(array) for name, array in model_inputs(clips, self._settings).items()}

    def _scores(self, model: nn.Module, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return next(iter(self.outputs(model, **inputs).values()))

    def _reference(self, clips: np.ndarray, model: nn.Module) -> Answer:
        return _answer(output.numpy() for output in self.outputs(model, **self._inputs(clips)).values())

    def _transcribe(self, clip: np.ndarray, model: nn.Module) -> Answer:
        answer = self._reference(clip[None], model)
        check_count(_TOKENS_FILE, self.tokens, answer.values.shape[-1])
        frames = answer.values[0, : int(answer.others[0][0]) if answer.others else None]
        return replace(answer, text=self._text_of(frames.argmax(-1).tolist()))


class FbankCtc(Ctc):
    """Is the base of a model of your own, in sherpa's zipformer-CTC form.

    Override `build`, and set `subsampling_factor`.
    """

    features = "fbank"
    subsampling_factor = 4

    def recognise(self, model: nn.Module, x: torch.Tensor, x_lens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Turns features [batch, frames, 80] and their lengths into log-probabilities and theirs."""
        return model(x, x_lens)

    def outputs(self, model: nn.Module, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        scores, lengths = self.recognise(model, **inputs)
        return {"log_probs": scores, "log_probs_len": lengths.long()}

    def metadata(self) -> dict[str, str]:
        return {"model_type": "zipformer2_ctc", "subsampling_factor": str(self.subsampling_factor)}


class WaveformCtc(Ctc):
    """A stock model of the wav2vec 2.0 kind. For your own, override `build` and `recognise`."""

    features = "waveform"

    def build(self) -> nn.Module:
        kind = transformers.MODEL_FOR_CTC_MAPPING.get(type(self.config), None)
        if kind is None or kind.main_input_name != "input_values":
            raise KilnError(
                f"config.yaml: {self.config.model_type} is no CTC model on raw audio in transformers. Check `source`."
            )
        return stock.build(kind, self.config)

    def recognise(self, model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        """From samples [batch, length] of zero mean and unit variance, to scores."""
        return model(x)[0]

    def outputs(self, model: nn.Module, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.recognise(model, **inputs)}

    def metadata(self) -> dict[str, str]:
        return {"model_type": "omnilingual-asr"}

    def layout(self) -> Layout:
        model = self.build()
        if not isinstance(model, transformers.PreTrainedModel):
            return super().layout()
        layout = stock.layout(model, transformers.MODEL_MAPPING[type(self.config)])
        for variant in layout.variants:
            variant.recomputed += [_TRAINING_ONLY, f"{layout.base_prefix}.{_TRAINING_ONLY}"]
        return layout

    @cached_property
    def config(self) -> Any:
        preprocessor = self._described("preprocessor_config.json")
        preprocessor |= self._described("processor_config.json").get("feature_extractor", {})
        if not preprocessor.get("do_normalize", True) or preprocessor.get("sampling_rate", 16_000) != self.sample_rate:
            raise KilnError(
                f"{self.source}: sherpa-onnx gives a raw-audio model normalised samples at 16 kHz, and this one's "
                "`do_normalize` or `sampling_rate` asks for others. Use a model that was trained on those."
            )
        config = stock.read_config(self.source, self.checkpoint_config)
        config.mask_time_prob = config.mask_feature_prob = 0.0  # Then the model has no _TRAINING_ONLY.
        return config

    @cached_property
    def tokens(self) -> list[str]:
        """The source's vocabulary, unless `tokens` is set. Each token is spelled as its tokenizer decodes it."""
        if (tokenizer := self._tokenizer) is None:
            return super().tokens
        blank, names = tokenizer.pad_token_id, tokenizer.convert_ids_to_tokens(list(range(self.config.vocab_size)))
        letter = next(index for index, name in enumerate(names) if name.isalpha())
        alone = tokenizer.decode([letter])

        def spelled(index: int) -> str:
            between = tokenizer.decode([letter, blank, index, blank, letter]).removeprefix(alone).removesuffix(alone)
            return re.sub(r"\A ", "▁", between.rstrip()) or " "

        return [
            "<blk>" if index == blank else _END if name == _END else spelled(index) for index, name in enumerate(names)
        ]

    def _text_of(self, best: list[int]) -> str:
        if self._tokenizer is None:
            return super()._text_of(best)
        return tidy(self._tokenizer.batch_decode([best])[0].replace(_END, ""))

    @cached_property
    def _tokenizer(self) -> Any:
        if (self.source / TOKENS).exists() or not (self.source / "vocab.json").exists():
            return None
        # A phoneme tokenizer would load a phonemizer, which only encoding needs.
        given = {"do_phonemize": False} if "do_phonemize" in self._described("tokenizer_config.json") else {}
        try:
            return transformers.AutoTokenizer.from_pretrained(self.source, trust_remote_code=False, **given)
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise KilnError(
                f"{self.source}: its tokenizer cannot be loaded ({first_line(error)}). Set `tokens` to a tokens.txt."
            ) from error

    def _described(self, name: str) -> dict[str, Any]:
        return json.loads((self.source / name).read_bytes()) if (self.source / name).exists() else {}


def _transcribe(host: Any, clip: np.ndarray) -> Answer:
    return replace(_scores(host, clip[None]), text=host.transcribe_samples(clip))


def _scores(host: Any, clips: np.ndarray) -> Answer:
    return _answer(host.outputs(clips).values())


def _answer(outputs: Iterable[np.ndarray]) -> Answer:
    scores, *lengths = outputs
    return Answer(scores, others=tuple(lengths))
