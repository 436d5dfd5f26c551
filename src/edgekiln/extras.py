"""Lists the optional dependencies, and says how to install one that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from edgekiln.errors import KilnError

# By import name.
EXTRAS = {
    "build": ("snakemake", "torch", "transformers", "dvc", "peft", "rich", "yaml", "safetensors", "PIL"),
    "coreml": ("coremltools",),
    "onnx": ("onnxruntime", "onnx", "onnx_ir", "onnxscript"),
    "executorch": ("executorch",),
    "qnn": ("onnxruntime_qnn", "onnx"),
    "coreai": ("coreai", "coreai_torch"),
    "llm": ("onnxruntime_genai",),
    "speech": ("sherpa_onnx", "soundfile", "soxr", "kaldi_native_fbank", "jiwer"),
    "sentence": ("sentence_transformers",),
    "vision": ("timm", "torchvision"),
}
# The vendors publish these for few machines.
MACHINES = {
    "coreml": "Python 3.11 to 3.13, on a Mac or on Linux on x86-64",
    "qnn": "Linux with glibc 2.35 or later",
    "coreai": "Linux on x86-64 with glibc 2.34 or later, or a Mac with Apple silicon",
}
_NATIVE = {"coremltools": "libmilstoragepython"}  # Where it has no wheel, pip installs the package without this.


def is_hollow(package: str) -> bool:
    """Says whether the package is installed without its native library."""
    spec = find_spec(package) if package in _NATIVE else None
    return bool(spec and spec.origin and not any(Path(spec.origin).parent.glob(f"{_NATIVE[package]}.*")))


def missing(package: str) -> str:
    extra = next(extra for extra, packages in EXTRAS.items() if package in packages)
    if is_hollow(package):
        return (
            f"{package} is installed without its native library, which exists only for {MACHINES[extra]}. "
            "Here, build the other targets"
        )
    message = f"{package} is not installed. It comes with an extra: pip install 'edgekiln[{extra}]'"
    if extra in MACHINES:
        message += f". That installs only on {MACHINES[extra]}; on another machine, build the other targets"
    return message


@contextmanager
def naming_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if not any(package in packages for packages in EXTRAS.values()):
            raise
        raise KilnError(missing(package)) from error
