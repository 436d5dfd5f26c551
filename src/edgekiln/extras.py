"""Lists the optional dependencies, and says how to install one that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgekiln.errors import KilnError

# By import name.
EXTRAS = {
    "build": ("snakemake", "torch", "transformers", "dvc", "peft", "rich", "yaml", "safetensors", "PIL"),
    "coreml": ("coremltools",),
    "onnx": ("onnxruntime", "onnx", "onnx_ir", "onnxscript"),
    "executorch": ("executorch",),
    "llm": ("onnxruntime_genai",),
    "speech": ("sherpa_onnx", "soundfile", "soxr", "kaldi_native_fbank", "jiwer"),
    "sentence": ("sentence_transformers",),
    "vision": ("timm", "torchvision"),
}


def missing(package: str) -> str:
    extra = next(extra for extra, packages in EXTRAS.items() if package in packages)
    return f"{package} is not installed. It comes with an extra: pip install 'edgekiln[{extra}]'"


@contextmanager
def naming_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if not any(package in packages for packages in EXTRAS.values()):
            raise
        raise KilnError(missing(package)) from error
