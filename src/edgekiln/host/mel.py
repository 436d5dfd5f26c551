"""Runs Whisper's encoder, on the log-mel features that transformers computes from a clip."""

from pathlib import Path

import numpy as np

from edgekiln.host.files import HOST_FILE, MEL_FILTERS, MelFile
from edgekiln.host.functions import Functions
from edgekiln.host.runner import Arrays, Runner

LONGEST_SECONDS = 3600
# transformers fills a long clip's last window with zeros. The ONNX encoder takes exact zeros for sherpa-onnx's padding.
_NEARLY_ZERO = 1e-12


class MelHost:
    def __init__(self, folder: Path, runner: Runner, *, truncate: bool = False) -> None:
        self.runner, self.executed_by, self._functions = runner, runner.executed_by, Functions(runner)
        self.settings, self._filters = MelFile.load(folder / HOST_FILE), np.load(folder / MEL_FILTERS)

    def features(self, samples: np.ndarray) -> np.ndarray:
        """[bins, frames]. A short clip is first filled up with silence."""
        size, hop, least = self.settings.window, self.settings.hop, self.settings.frames
        filled = np.pad(np.pad(samples, (0, max(least * hop - len(samples), 0))), size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(filled, size)[::hop][:-1]
        window = np.hanning(size + 1)[:-1]
        blocks = (frames[start : start + least] for start in range(0, len(frames), least))
        power = np.concatenate([np.abs(np.fft.rfft(block * window)) ** 2 @ self._filters for block in blocks])
        levels = np.log10(power.clip(1e-10)).T
        return (levels.clip(levels.max() - 8) / 4 + 1).astype(np.float32)

    def memory(self, features: np.ndarray) -> Arrays:
        """The keys and values that the decoder attends to, for the first window of these features."""
        window = features[:, : self.settings.frames]
        mel = np.pad(window, [(0, 0), (0, self.settings.frames - window.shape[1])], constant_values=_NEARLY_ZERO)
        return self._functions.call(1, {"mel": mel[None]})
