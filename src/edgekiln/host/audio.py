"""Reads a clip, and computes the features that sherpa-onnx computes from it."""

from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np

from edgekiln.errors import KilnError, first_line
from edgekiln.host.files import AnyHostFile

# Less gives a model no frame to work on. Attention over more needs gigabytes.
SHORTEST_SECONDS, LONGEST_SECONDS = 0.1, 120


class SpeechFile(AnyHostFile):
    features: Literal["fbank", "waveform"]
    sample_rate: int
    feature_dim: int  # Of fbank features.


def read_audio(path: str | PathLike[str], sample_rate: int = 16_000, longest: int = LONGEST_SECONDS) -> np.ndarray:
    """Reads float32 samples in [-1, 1], with the channels averaged."""
    import soundfile
    import soxr

    try:
        with Path(path).open("rb") as file, soundfile.SoundFile(file) as clip:
            seconds = clip.frames / clip.samplerate
            if not SHORTEST_SECONDS <= seconds <= longest:
                raise KilnError(f"{path}: lasts {seconds:.4g} s. Use clips of {SHORTEST_SECONDS} to {longest} s.")
            samples = clip.read(dtype="float32", always_2d=True).mean(1)
    except (OSError, soundfile.LibsndfileError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.error_string.rstrip(".")
        raise KilnError(f"{path}: cannot be read as audio ({cause or first_line(error)}). Use wav or flac.") from error
    if not np.isfinite(samples).all():
        raise KilnError(f"{path}: holds NaN or infinite samples. Save the clip again.")
    return samples if clip.samplerate == sample_rate else soxr.resample(samples, clip.samplerate, sample_rate)


def fbank(samples: np.ndarray, sample_rate: int = 16_000, bins: int = 80) -> np.ndarray:
    """Computes features [frames, bins], one frame each 10 ms. Train on these: they are what the phone will compute."""
    import kaldi_native_fbank

    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither, options.frame_opts.snip_edges = sample_rate, 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = bins, -400
    bank = kaldi_native_fbank.OnlineFbank(options)
    bank.accept_waveform(sample_rate, samples.tolist())
    bank.input_finished()
    return np.stack([bank.get_frame(index) for index in range(bank.num_frames_ready)])


def model_inputs(clips: np.ndarray, settings: SpeechFile) -> dict[str, np.ndarray]:
    """Computes the model's inputs from clips of one length, [batch, samples]."""
    if settings.features == "waveform":
        return {"x": (clips - clips.mean(1, keepdims=True)) / np.sqrt(clips.var(1, keepdims=True) + np.float32(1e-5))}
    x = np.stack([fbank(clip, settings.sample_rate, settings.feature_dim) for clip in clips])
    return {"x": x, "x_lens": np.full(len(x), x.shape[1], np.int64)}
