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
from edgekiln.host import sherpa
from edgekiln.host.audio import read_audio
from edgekiln.host.base import Host
from edgekiln.host.files import EMBEDDINGS, HOST_FILE, TOKENIZER, TOKENS, AnyHostFile
from edgekiln.host.functions import Functions
from edgekiln.host.generation.decoding import STEP_INPUTS, Decoded, Decoder, decode, observed_steps
from edgekiln.host.generation.settings import DecoderFile
from edgekiln.host.generation.token_rules import Rules
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import DYNAMIC, Arrays, Runner, threads
from edgekiln.host.text.tokenizing import TOKEN_INPUTS
from edgekiln.host.vectors import Input, Observed

LONGEST_SECONDS = 3600
# transformers fills a long clip's last window with zeros. The ONNX encoder takes exact zeros for sherpa-onnx's padding.
_NEARLY_ZERO = 1e-12
SELF_CACHE = ("n_layer_self_k_cache", "n_layer_self_v_cache")  # As sherpa-onnx names them, behind in_ and out_.
_FRAMES_PER_STAMP = 2


MEL_FILTERS = "mel_filters.npy"


class WhisperFile(DecoderFile):
    """`start_ids` is the first token alone."""

    languages: dict[str, int]  # Empty for a model of one language.
    tasks: dict[str, int]
    language: str | None  # None to detect it.
    task: str | None
    no_timestamps_id: int  # The timestamps follow it.
    max_initial_timestamp: int | None
    always_timestamps: bool
    max_length: int
    max_new_tokens: int | None
    positions_limit: int


class MelFile(AnyHostFile):
    sample_rate: int
    window: int  # This and the next are in samples.
    hop: int
    frames: int  # That the encoder takes.


class MelHost(Host):
    """Runs the encoder, on the log-mel features that transformers computes from a clip."""

    input_meanings = {"mel": "Whisper's log-mel features, with the filters of `mel_filters.npy`"}

    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        super().__init__(runner)
        self._functions = Functions(runner)
        self.settings, self._filters = MelFile.load(folder / HOST_FILE), np.load(folder / MEL_FILTERS)

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        given = MelFile.load(folder / HOST_FILE)
        return [
            f"Take one channel at {given.sample_rate} Hz, filled with silence to {given.frames * given.hop} samples.",
            f"Take the power spectrum of a Hann window of {given.window} around every {given.hop}th sample, with the "
            f"ends reflected, and multiply it by `{MEL_FILTERS}`.",
            "Take log10, raise all that is over 8 below the largest to that level, divide by 4, and add 1.",
        ]

    def features(self, samples: np.ndarray) -> np.ndarray:
        """Computes the log-mel features, [bins, frames]. A short clip is first filled up with silence."""
        size, hop, least = self.settings.window, self.settings.hop, self.settings.frames
        filled = np.pad(np.pad(samples, (0, max(least * hop - len(samples), 0))), size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(filled, size)[::hop][:-1]
        window = np.hanning(size + 1)[:-1]
        blocks = (frames[start : start + least] for start in range(0, len(frames), least))
        power = np.concatenate([np.abs(np.fft.rfft(block * window)) ** 2 @ self._filters for block in blocks])
        levels = np.log10(power.clip(1e-10)).T
        return (levels.clip(levels.max() - 8) / 4 + 1).astype(np.float32)

    def memory(self, features: np.ndarray) -> Arrays:
        """Gives the keys and values that the decoder attends to, for the first window of these features."""
        window = features[:, : self.settings.frames]
        mel = np.pad(window, [(0, 0), (0, self.settings.frames - window.shape[1])], constant_values=_NEARLY_ZERO)
        return self._functions.call(1, {"mel": mel[None]})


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


class WhisperHost(Host):
    input_meanings = {
        **TOKEN_INPUTS,
        **STEP_INPUTS,
        "tokens": "the ids that are new in this call",
        "offset": "the number of tokens before them",
        **{f"in_{name}": f"zeros at first, and then the last call's `out_{name}`" for name in SELF_CACHE},
        **dict.fromkeys(("n_layer_cross_k", "n_layer_cross_v"), "the encoder's output of that name"),
    }

    def __init__(self, folder: Path, runner: Runner, *, encoder: MelHost, truncate: bool = False) -> None:
        super().__init__(runner)
        self.encoder, self.truncate = encoder, truncate
        self._folder, self.settings = folder, WhisperFile.load(folder / HOST_FILE)
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        self.loads_in_sherpa = DYNAMIC in runner.functions
        self._steps = (
            _SherpaSteps(runner) if self.loads_in_sherpa else _StaticSteps(folder, runner, self.settings.positions)
        )
        self._rules = Rules(self.settings.end_ids, self.settings.bans, self.settings.score_rules)

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        settings = WhisperFile.load(folder / HOST_FILE)
        chosen = ", one of `languages` and one of `tasks` from `host.json`" if settings.languages else ""
        return [
            f"Start the decoder on the ids {settings.start_ids}{chosen}, and {settings.no_timestamps_id}.",
            "Give it each token that it chooses, which is the best that `score_rules` does not suppress, until it "
            f"chooses one of {settings.end_ids}.",
        ]

    @classmethod
    def engine_code(cls, folder: Path, graph: ShippedGraph, encoder: ShippedGraph | None) -> str | None:
        if not (encoder and DYNAMIC in graph.functions):
            return None
        settings = WhisperFile.load(folder / HOST_FILE)
        files = f"{sherpa.path(encoder.artifact)}, {sherpa.path(graph.artifact)}"
        asked = f'language = "{settings.language or ""}", task = "{settings.task or "transcribe"}"'
        return sherpa.kotlin(graph, f"whisper = OfflineWhisperModelConfig({files}, {asked})")

    def transcribe(self, path: str | PathLike[str], language: str | None = None, task: str | None = None) -> str:
        """Transcribes a wav, flac or mp3 file of up to an hour.

        `language` is a code such as de, and `task` may be translate.
        """
        return self.transcribe_samples(
            read_audio(path, self.encoder.settings.sample_rate, LONGEST_SECONDS), language, task
        )

    def transcribe_samples(self, samples: np.ndarray, language: str | None = None, task: str | None = None) -> str:
        """Transcribes one channel at the model's rate, in [-1, 1]."""
        features = self.encoder.features(samples)
        return self.read(features, self.encoder.memory(features), language, task)[0]

    def read(
        self, features: np.ndarray, memory: Arrays, language: str | None = None, task: str | None = None
    ) -> tuple[str, list[int], Decoded]:
        """Gives the text, and the first window's start tokens and steps. `memory` is that window's."""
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
        """Gives the scores that each of `tokens` would be chosen from."""
        self._steps.begin(memory)
        return np.stack([self._steps.feed(each) for each in (start, *([token] for token in tokens[:-1]))])

    def by_sherpa(self, samples: np.ndarray) -> str:
        """Gives what an app gets from sherpa-onnx with an ONNX release. It reads under 30 s."""
        stream = self._sherpa.create_stream()
        stream.accept_waveform(self.encoder.settings.sample_rate, samples)
        self._sherpa.decode_stream(stream)
        return stream.result.text.strip()

    def answer(self, path: str, language: str | None = None) -> dict[str, Any]:
        """Gives what `edgekiln run` prints."""
        return {"text": self.transcribe(path, language)}

    def observe(self, given: Input, folder: Path) -> Observed:
        """The language is not detected: for a sound that is no speech, two devices might each find another."""
        features = self.encoder.features(read_audio(folder / str(given.file), self.encoder.settings.sample_rate))
        memory, count = self.encoder.memory(features), given.max_new_tokens or 1
        language = self.settings.language or next(iter(self.settings.languages), None)
        start = [*self._start(memory, language, None), self.settings.no_timestamps_id]
        self._steps.begin(memory)
        decoded = decode(lambda tokens: self._steps.feed(tokens[-1:] or start), count, self._rules, start)
        found = observed_steps(decoded, count)
        return replace(found, outputs={**found.outputs, "mel": features}, ids=start)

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


def with_timestamp_rules(
    scores: np.ndarray, new: Sequence[int], first_stamp: int, end_id: int, latest_start: int | None
) -> np.ndarray:
    """A window opens with a stamp. Later ones come in twos, one to close and one to open, and never go back."""
    scores, stamps = scores.copy(), [token for token in new if token >= first_stamp]
    scores[first_stamp - 1] = -np.inf
    if not new:
        scores[:first_stamp] = -np.inf
        scores[len(scores) if latest_start is None else first_stamp + latest_start + 1 :] = -np.inf
    elif len(new) > 1 and new[-2] < first_stamp <= new[-1]:
        scores[:end_id] = scores[first_stamp : new[-1]] = -np.inf
    elif stamps:
        scores[first_stamp : len(scores) if new[-1] >= first_stamp else stamps[-1] + 1] = -np.inf
    if np.logaddexp.reduce(scores[first_stamp:]) > scores[:first_stamp].max():
        scores[:first_stamp] = -np.inf
    return scores


def finished(tokens: list[int], first_stamp: int) -> tuple[list[int], int | None]:
    """The tokens to keep. If the last segment is cut off, also the frame at which the next window starts."""
    is_stamp = [token >= first_stamp for token in tokens]
    joins = [index for index in range(len(tokens) - 1) if is_stamp[index] and is_stamp[index + 1]]
    if not joins or is_stamp[-2:] == [False, True]:
        return tokens, None
    return tokens[: joins[-1] + 2], (tokens[joins[-1]] - first_stamp) * _FRAMES_PER_STAMP
