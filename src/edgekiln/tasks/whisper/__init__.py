"""Implements task `whisper`. Its reference is transformers' feature extractor and `generate`, from audio to text."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from edgekiln.errors import KilnError, first_line
from edgekiln.graphs.part import Batch, Part
from edgekiln.host.audio import read_audio
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, TOKENS
from edgekiln.host.tasks.whisper import LONGEST_SECONDS, MEL_FILTERS, MelFile, WhisperFile
from edgekiln.host.vectors import Input
from edgekiln.tasks import stock
from edgekiln.tasks.answers import Answer, Texts, Timing
from edgekiln.tasks.generation.config import read_generation_config
from edgekiln.tasks.own_inputs import PHRASES, save_sound, sound
from edgekiln.tasks.samples import Sample
from edgekiln.tasks.samples.media import read_clips
from edgekiln.tasks.scores import Scorer
from edgekiln.tasks.span import Span
from edgekiln.tasks.speech.error_rates import ONE_LESS_WER, error_rates, speech_metrics
from edgekiln.tasks.stock.decoder import entries
from edgekiln.tasks.stock.tokenizer_files import portable
from edgekiln.tasks.task import Task, Trial
from edgekiln.tasks.whisper import functions
from edgekiln.tasks.whisper.entry import Transcription
from edgekiln.tasks.whisper.host_file import choose_language, host_file
from edgekiln.weights.layout import Layout
from edgekiln.weights.precision import narrowed
from edgekiln.weights.tensor_file import Weights

_SHERPA_SECONDS = 29  # It cuts a longer clip.


@dataclass
class _Case:
    """A clip, and what the artifact is led along in its first window: the model's own tokens, unless made up."""

    clip: np.ndarray
    start: Sequence[int] = ()
    tokens: Sequence[int] = ()
    text: str = ""


class Whisper(Task):
    """Both parts have one function, so the lengths that it is given mean nothing."""

    generation: Transcription = Transcription()
    gives_labels = True
    pooled_metrics = frozenset({"label_agreement", "text_agreement"})

    @cached_property
    def config(self) -> Any:
        config = stock.read_config(self.source, self.checkpoint_config)
        if config.model_type != "whisper":
            raise KilnError(
                f"config.yaml: the source is a {config.model_type}, not Whisper. Check `source` and `task`."
            )
        return config

    @cached_property
    def generation_config(self) -> Any:
        if self.generation.bans or self.generation.prefix or self.generation.chat:
            raise KilnError("config.yaml: Whisper has no `bans`, `prefix` or `chat`. Remove them from `generation`.")
        config = read_generation_config(self.source, self.generation.overrides)
        choose_language(config, self.generation)
        return config

    @cached_property
    def extractor(self) -> Any:
        try:
            return transformers.WhisperFeatureExtractor.from_pretrained(self.source, dither=0.0)
        except (OSError, ValueError) as error:
            raise KilnError(
                f"{self.source}: has no feature extractor ({first_line(error)}). Save one there."
            ) from error

    @cached_property
    def tokenizer(self) -> Any:
        return stock.read_tokenizer(self.source)

    def build(self) -> nn.Module:
        return stock.build(transformers.WhisperForConditionalGeneration, self.config)

    def layout(self) -> Layout:
        return stock.layout(self.build(), transformers.WhisperModel)

    def for_part(self, name: str) -> Task:
        if name != "encoder":
            return self
        encoder = _Encoder(self.source)
        vars(encoder).update(vars(self))
        return encoder

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        if length > 1:
            raise KilnError("config.yaml: this decoder takes one token at a time. Remove its `buckets`.")
        return functions.static_decoder(model, self._slots)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        return functions.sherpa_decoder(model, self.config.max_target_positions)

    def samples(self, path: Path) -> list[Sample]:
        assert self.generation_config  # Whatever is refused there is then refused before anything is converted.
        return read_clips(path, self.ignored_fields)

    def batches(self, samples: Sequence[Sample]) -> Iterator[Batch]:
        for case in (_Case(self._read(sample)) for sample in samples):
            yield Batch(partial(self._forced, case), prepare=partial(self._decode, case))

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        cases = [_Case(self._read(sample)) for sample in samples]
        for sample, case in zip(samples, cases, strict=True):
            reference, run, quick = partial(self._answer, case), partial(_answer, case), partial(self._values, case)
            yield Trial(sample.name, "L1", reference, run, truth=sample.reference, quick=quick)
        if cases:
            words = self.tokenizer.encode("One, two, three and so on.", add_special_tokens=False)
            full = _Case(cases[0].clip, self._host_file.start_ids, np.resize(words, self._slots).tolist())
            # Every step reads the cache that the earlier ones wrote, so a few of their logits show a fault in it.
            yield Trial(
                "a full cache",
                "L1",
                lambda model: self._values(full, model)[::-8],
                lambda host: _values(full, host)[::-8],
                True,
                True,
            )

    def golden_trials(self, span: Span, folder: Path) -> list[Trial]:
        words = self.tokenizer.encode(PHRASES[0], add_special_tokens=False)[:3]
        case = _Case(self._own_clip(), self._host_file.start_ids, words)
        return [Trial("a hum", "L1", partial(self._values, case), partial(_values, case))]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        save_sound(folder / "hum.wav", 1, self.extractor.sampling_rate)
        return {"a hum": Input(file="hum.wav", max_new_tokens=3)}

    def metrics(self, samples: Sequence[Sample]) -> set[str]:
        return speech_metrics(samples) | {"label_agreement", "sherpa_cer_increase"}

    @property
    def scorer(self) -> Scorer:
        return ONE_LESS_WER

    def text_metrics(self, texts: Sequence[Texts]) -> dict[str, float]:
        return error_rates(texts)

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        self._host_file.save(folder / HOST_FILE)
        backend = portable(self.tokenizer)
        (folder / TOKENIZER).write_text(backend.to_str(), encoding="utf-8")
        if tables is None:
            text_tokens = {name: i for name, i in backend.get_vocab().items() if i < self._host_file.end_ids[0]}
            (folder / TOKENS).write_text(functions.sherpa_tokens(text_tokens), encoding="utf-8")
            return
        table = tables["model.decoder.embed_tokens.weight"]
        np.save(folder / EMBEDDINGS, narrowed(table, dtype, lambda: "The decoder's embedding table"))
        np.save(folder / "position.npy", tables["model.decoder.embed_positions.weight"][: self._slots])

    @property
    def _slots(self) -> int:
        return min(self.sizes.cache, self.config.max_target_positions)

    @cached_property
    def _host_file(self) -> WhisperFile:
        return host_file(self.generation_config, self.config.max_target_positions)

    def _read(self, sample: Sample) -> np.ndarray:
        return read_audio(str(sample.audio), self.extractor.sampling_rate, LONGEST_SECONDS)

    def _own_clip(self) -> np.ndarray:
        return sound(self.extractor.n_samples, self.extractor.sampling_rate)

    def _features(self, clip: np.ndarray) -> Tensor:
        whole = {"truncation": False, "padding": "longest"} if len(clip) > self.extractor.n_samples else {}
        return self.extractor(
            clip, sampling_rate=self.extractor.sampling_rate, return_tensors="pt", **whole
        ).input_features

    @torch.no_grad()
    def _decode(self, case: _Case, model: Any) -> None:
        if case.start:
            return
        features, config = self._features(case.clip), copy.deepcopy(self.generation_config)
        config.max_length = self._host_file.max_length
        model.generation_config = config
        stamped = self._host_file.always_timestamps or features.shape[-1] > functions.frames_of(self.config)
        seen: list[list[int]] = []

        def note(tokens: Tensor, scores: Tensor) -> Tensor:
            seen.append(tokens[0].tolist())
            return scores

        found = model.generate(
            features, return_timestamps=stamped, logits_processor=transformers.LogitsProcessorList([note])
        )
        steps = next((index for index in range(1, len(seen)) if seen[index] == seen[0]), len(seen))
        # The last token is not fed back, so any stands for it.
        case.start, case.tokens = seen[0], [*seen[steps - 1][len(seen[0]) : self._slots], 0]
        case.text = self.tokenizer.decode(
            found[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
        ).strip()

    def _forced(self, case: _Case, model: nn.Module) -> Tensor:
        self._decode(case, model)
        window = self._features(case.clip)[..., : functions.frames_of(self.config)]
        ids = torch.tensor([[*case.start, *case.tokens[:-1]]])
        return model(window, decoder_input_ids=ids, use_cache=False).logits[0, len(case.start) - 1 :]

    def _values(self, case: _Case, model: nn.Module) -> np.ndarray:
        return self._forced(case, model).numpy()

    def _answer(self, case: _Case, model: nn.Module) -> Answer:
        with _encoding_once(model):
            return Answer(self._values(case, model), case.text)


class _Encoder(Whisper):
    gives_labels = False

    def part(self, model: nn.Module, name: str, length: int) -> Part:
        return functions.static_encoder(model)

    def dynamic_part(self, model: nn.Module, name: str) -> Part:
        blank, slots = self.tokenizer.encode(" ", add_special_tokens=False)[0], self.config.max_target_positions
        return functions.sherpa_encoder(model, functions.sherpa_metadata(self.config, self._host_file, blank, slots))

    def trials(self, samples: Sequence[Sample], lengths: Sequence[int], *, truncate: bool) -> Iterator[Trial]:
        clips = [self._read(sample) for sample in samples]
        for sample, clip in zip(samples, clips, strict=True):
            yield Trial(sample.name, "L1", partial(self._memory, clip), partial(_memory, clip))
        if clips:
            full = np.resize(np.concatenate(clips[:20]), self.extractor.n_samples)
            yield Trial("a full window", "L1", partial(self._memory, full), partial(_memory, full), True, True)

    def golden_trials(self, span: Span, folder: Path) -> list[Trial]:
        return [Trial("a hum", "L1", partial(self._memory, self._own_clip()), partial(_memory, self._own_clip()))]

    def vector_inputs(self, host: Any, folder: Path) -> dict[str, Input]:
        return {}  # Those of the decoder go through the encoder.

    def write_host_files(self, folder: Path, tables: Weights | None, dtype: str, labels: list[str] | None) -> None:
        folder.mkdir()
        given = self.extractor
        sizes = {"window": given.n_fft, "hop": given.hop_length, "frames": functions.frames_of(self.config)}
        MelFile(host="whisper-encoder", sample_rate=given.sampling_rate, **sizes).save(folder / HOST_FILE)
        np.save(folder / MEL_FILTERS, given.mel_filters.astype(np.float32))

    def _memory(self, clip: np.ndarray, model: nn.Module) -> Answer:
        """Gives the memory as the model's own decoder keeps it."""
        window = self._features(clip)[..., : functions.frames_of(self.config)]
        cache = model(window, decoder_input_ids=torch.tensor([self._host_file.start_ids]), use_cache=True).cache
        keys, values = (x.transpose(1, 2).flatten(2).numpy() for x in entries(cache.cross_attention_cache))
        return Answer(keys, others=(values,))


def _encoding_once(model: Any) -> AbstractContextManager[object]:
    """Finding the language, generating and scoring would each run the encoder on the same window."""
    encoder, last = model.get_encoder(), list[Any]()

    @wraps(forward := encoder.forward)
    def once(input_features: Tensor, *others: Any, **options: Any) -> Any:
        if not (last and torch.equal(last[0], input_features)):
            last[:] = input_features, forward(input_features, *others, **options)
        return copy.copy(last[1])

    return mock.patch.object(encoder, "forward", once)


def _memory(clip: np.ndarray, host: Any) -> Answer:
    """Gives the memory with a row for each position, whether or not the artifact has an axis for the heads."""
    keys, values = (x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1) for x in host.memory(host.features(clip)).values())
    return Answer(keys, others=(values,))


def _values(case: _Case, host: Any) -> np.ndarray:
    return host.scores(host.encoder.memory(host.encoder.features(case.clip)), case.start, case.tokens)


def _answer(case: _Case, host: Any) -> Answer:
    """While the artifact chooses as the model did, its own run is also the teacher-forced one."""
    features, started = host.encoder.features(case.clip), time.perf_counter()
    memory, seconds = host.encoder.memory(features), time.perf_counter() - started
    text, start, own = host.read(features, memory)
    is_same = not case.tokens or (start == case.start and own.tokens[:-1] == case.tokens[:-1])
    values = np.stack(own.scores) if is_same else host.scores(memory, case.start, case.tokens)
    fits = host.loads_in_sherpa and len(case.clip) <= _SHERPA_SECONDS * host.encoder.settings.sample_rate
    return Answer(
        values, text, Timing(seconds, own.step_seconds), by_sherpa=host.by_sherpa(case.clip) if fits else None
    )
