"""Runs a CTC model. Its text comes from sherpa-onnx, the engine that the app runs."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from edgekiln.errors import KilnError
from edgekiln.host import sherpa
from edgekiln.host.audio import SpeechFile, model_inputs, read_audio
from edgekiln.host.base import Host
from edgekiln.host.files import HOST_FILE, TOKENS
from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import DYNAMIC, Arrays, Runner, threads
from edgekiln.host.tokens import check_count, read_tokens, tidy
from edgekiln.host.vectors import Input, Observed, tied_labels


class SpeechHost(Host):
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        import sherpa_onnx

        if runner.path.suffix != ".onnx":
            raise KilnError(f"{runner.path}: sherpa-onnx loads only ONNX. Use `target: onnx` for a speech model.")
        super().__init__(runner)
        self.settings = SpeechFile.load(folder / HOST_FILE)
        self._output, scores = next(iter(runner.functions[DYNAMIC].outputs.items()))
        check_count(folder / TOKENS, read_tokens(folder / TOKENS), scores.shape[-1])
        self.executed_by = f"sherpa-onnx {sherpa_onnx.__version__}"
        files = {"model": str(runner.path), "tokens": str(folder / TOKENS), "num_threads": threads()}
        if self.settings.features == "fbank":
            features = self.settings.model_dump(include={"sample_rate", "feature_dim"})
            self._recognizer = sherpa_onnx.OfflineRecognizer.from_zipformer_ctc(**files, **features)
        else:
            self._recognizer = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(**files)

    @classmethod
    def instructions(cls, folder: Path, graph: ShippedGraph) -> list[str]:
        settings = SpeechFile.load(folder / HOST_FILE)
        if settings.features == "waveform":
            given = "`x` is the samples less their mean, over the root of their variance plus 1e-5."
        else:
            given = (
                f"`x` is Kaldi's fbank features: {settings.feature_dim} bins up to 400 Hz below the highest frequency, "
                "with no dither and with the edges kept. `x_lens` is the number of frames."
            )
        return [
            f"sherpa-onnx does all of this. Take one channel at {settings.sample_rate} Hz, from -1 to 1.",
            given,
            f"Take each frame's best token from `{TOKENS}`, merge repeats, and drop the blank.",
        ]

    @classmethod
    def engine_code(cls, folder: Path, graph: ShippedGraph, encoder: ShippedGraph | None) -> str:
        settings, model = SpeechFile.load(folder / HOST_FILE), sherpa.path(graph.artifact)
        if settings.features == "waveform":
            return sherpa.kotlin(graph, f"omnilingual = OfflineOmnilingualAsrCtcModelConfig({model})")
        features = f"FeatureConfig(sampleRate = {settings.sample_rate}, featureDim = {settings.feature_dim})"
        return sherpa.kotlin(graph, f"zipformerCtc = OfflineZipformerCtcModelConfig({model})", features)

    def transcribe(self, path: str | PathLike[str]) -> str:
        """Transcribes a wav or flac file, at any rate and with any number of channels."""
        return self.transcribe_samples(read_audio(path, self.settings.sample_rate))

    def transcribe_samples(self, samples: np.ndarray) -> str:
        """Transcribes one channel at the model's rate, in [-1, 1]."""
        seconds, tried = len(samples) / self.settings.sample_rate, self.runner.functions[DYNAMIC].tried
        if seconds > tried.get("seconds", seconds):
            raise KilnError(
                f"The clip lasts {seconds:.4g} s, and this release was gated up to {tried['seconds']} s. Split it, or "
                "add a clip as long to the evaluation samples."
            )
        stream = self._recognizer.create_stream()
        stream.accept_waveform(self.settings.sample_rate, samples)
        self._recognizer.decode_stream(stream)
        return tidy(stream.result.text)

    def scores(self, clips: np.ndarray) -> np.ndarray:
        """Gives [batch, frames, tokens] for clips of one length. sherpa-onnx hides them, so onnxruntime runs."""
        return self.outputs(clips)[self._output]

    def outputs(self, clips: np.ndarray) -> Arrays:
        """Gives the scores first, and then their lengths if the model gives them."""
        return self.runner.run(DYNAMIC, model_inputs(clips, self.settings))

    def observe(self, given: Input, folder: Path) -> Observed:
        samples = read_audio(folder / str(given.file), self.settings.sample_rate)
        scores = self.scores(samples[None])[0]
        return Observed(
            {self._output: scores},
            answer=[self.transcribe_samples(samples)],
            ties=lambda tolerance: {0: []} if tied_labels(scores, str, tolerance) else {},
        )

    def answer(self, path: str) -> dict[str, Any]:
        """Gives what `edgekiln run` prints."""
        return {"text": self.transcribe(path)}
