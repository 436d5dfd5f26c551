"""Transcribes a clip as transformers' greedy `generate` does, and a long one window by window."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edgekiln.errors import KilnError, nearest
from edgekiln.host.audio import read_audio
from edgekiln.host.decoding import Decoded, Decoder, decode
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, TOKENS, WhisperFile
from edgekiln.host.mel import LONGEST_SECONDS, MelHost
from edgekiln.host.runner import DYNAMIC, Arrays, Runner, threads
from edgekiln.host.timestamps import finished, with_timestamp_rules
from edgekiln.host.token_rules import Rules

SELF_CACHE = ("n_layer_self_k_cache", "n_layer_self_v_cache")  # As sherpa-onnx names them, behind in_ and out_.


class _StaticSteps:
    def __init__(self, folder: Path, runner: Runner, positions: Sequence[str]) -> None:
        self._decoder, self._table = Decoder(folder, runner, positions), np.load(folder / EMBEDDINGS, mmap_mode="r")
        self.slots = self._decoder.cache.slots

    def begin(self, memory: Arrays) -> None:
        self._decoder.begin(**memory)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        return self._decoder.feed(self._table[list(tokens)])


class _SherpaSteps:
    """The ONNX decoder looks tokens up and writes its cache itself."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._shape = runner, runner.functions[DYNAMIC].inputs[f"in_{SELF_CACHE[0]}"].shape
        self.slots = self._shape[2]

    def begin(self, memory: Arrays) -> None:
        empty = {f"in_{name}": np.zeros(self._shape, np.float32) for name in SELF_CACHE}
        self._given = dict(memory) | empty | {"offset": np.zeros(1, np.int64)}

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        outputs = self._runner.run(DYNAMIC, self._given | {"tokens": np.array([tokens], np.int64)})
        self._given |= {f"in_{name}": outputs[f"out_{name}"] for name in SELF_CACHE}
        self._given["offset"] = self._given["offset"] + len(tokens)
        return outputs["logits"][0, -1]


class WhisperHost:
    def __init__(self, folder: Path, runner: Runner, *, encoder: MelHost, truncate: bool = False) -> None:
        self.runner, self.encoder, self.truncate, self.executed_by = runner, encoder, truncate, runner.executed_by
        self._folder, self.settings = folder, WhisperFile.load(folder / HOST_FILE)
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        self.loads_in_sherpa = DYNAMIC in runner.functions
        self._steps = (
            _SherpaSteps(runner) if self.loads_in_sherpa else _StaticSteps(folder, runner, self.settings.positions)
        )
        self._rules = Rules(self.settings.end_ids, self.settings.bans, self.settings.score_rules)

    def transcribe(self, path: str | PathLike[str], language: str | None = None, task: str | None = None) -> str:
        """A wav, flac or mp3 file of up to an hour. `language` is a code such as de, and `task` may be translate."""
        return self.transcribe_samples(
            read_audio(path, self.encoder.settings.sample_rate, LONGEST_SECONDS), language, task
        )

    def transcribe_samples(self, samples: np.ndarray, language: str | None = None, task: str | None = None) -> str:
        """One channel at the model's rate, in [-1, 1]."""
        features = self.encoder.features(samples)
        return self.read(features, self.encoder.memory(features), language, task)[0]

    def read(
        self, features: np.ndarray, memory: Arrays, language: str | None = None, task: str | None = None
    ) -> tuple[str, list[int], Decoded]:
        """The text, and the first window's start tokens and steps. `memory` is that window's."""
        settings, size = self.settings, self.encoder.settings.frames
        stamped, first_stamp = settings.always_timestamps or features.shape[1] > size, settings.no_timestamps_id + 1
        start = self._start(memory, language, task) + ([] if stamped else [settings.no_timestamps_id])
        tokens, windows, seek, length = list[int](), list[Decoded](), 0, settings.max_length
        while seek < features.shape[1]:
            length = min(length + len(start), settings.positions_limit)  # transformers raises it for each window.
            limit = settings.max_new_tokens or length - len(start)
            decoded = self._window(self.encoder.memory(features[:, seek:]) if seek else memory, start, limit, stamped)
            kept, resume = finished(decoded.tokens[: -1 if decoded.ended else None], first_stamp)
            tokens, seek, windows = tokens + kept, seek + (resume or size), windows or [decoded]
        return self.tokenizer.decode([token for token in tokens if token < first_stamp]).strip(), start, windows[0]

    def scores(self, memory: Arrays, start: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
        """That each of `tokens` would be chosen from."""
        self._steps.begin(memory)
        return np.stack([self._steps.feed(each) for each in (start, *([token] for token in tokens[:-1]))])

    def by_sherpa(self, samples: np.ndarray) -> str:
        """What an app gets from sherpa-onnx with an ONNX release. It reads under 30 s."""
        stream = self._sherpa.create_stream()
        stream.accept_waveform(self.encoder.settings.sample_rate, samples)
        self._sherpa.decode_stream(stream)
        return stream.result.text.strip()

    def answer(self, path: str, language: str | None = None) -> dict[str, Any]:
        """What `edgekiln run` prints."""
        return {"text": self.transcribe(path, language)}

    def _start(self, memory: Arrays, language: str | None, task: str | None) -> list[int]:
        settings = self.settings
        for given, known in ((language, settings.languages), (task, settings.tasks)):
            if given and given not in known:
                raise KilnError(f"The model has no language or task '{given}'. {nearest(given, known)}")
        if not settings.languages:
            return list(settings.start_ids)
        task = task or settings.task or (language and "transcribe")
        if spoken := language or settings.language:
            token = settings.languages[spoken]
        else:
            token = max(settings.languages.values(), key=self.scores(memory, settings.start_ids, ())[0].__getitem__)
        return [*settings.start_ids, token, *([settings.tasks[task]] if task else [])]

    def _window(self, memory: Arrays, start: list[int], limit: int, stamped: bool) -> Decoded:
        settings, rules, room = self.settings, self._rules, self._steps.slots - len(start) + 1
        if stamped:
            given: dict[str, Any] = {
                "first_stamp": settings.no_timestamps_id + 1,
                "latest_start": settings.max_initial_timestamp,
            }
            rules = replace(rules, last_step=partial(with_timestamp_rules, end_id=settings.end_ids[0], **given))
        self._steps.begin(memory)
        decoded = decode(lambda tokens: self._steps.feed(tokens[-1:] or start), limit, rules, start, room=room)
        if not decoded.ended and len(decoded.tokens) < limit and not self.truncate:
            raise KilnError(
                f"A window's text fills the cache of {self._steps.slots}. Raise `cache_length` to "
                f"{settings.positions_limit}, or set `truncate: true` on the graph."
            )
        return decoded

    @cached_property
    def _sherpa(self) -> Any:
        import sherpa_onnx

        files = map(str, (self.encoder.runner.path, self.runner.path, self._folder / TOKENS))
        given = {"language": self.settings.language or "", "task": self.settings.task or "transcribe"}
        return sherpa_onnx.OfflineRecognizer.from_whisper(*files, **given, num_threads=threads())
