"""Says which installed packages count towards a job's key, and finds their versions."""

import ast
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path

_STANDARD_LIBRARY = Path(ast.__file__).parent
_NEUTRAL_PACKAGES = frozenset({"huggingface_hub", "psutil", "pydantic", "pydantic_core", "rich"})
# Looking these up would read every installed package's list of files.
_DISTRIBUTIONS = {"PIL": "pillow", "google": "protobuf", "ruamel": "ruamel.yaml", "yaml": "pyyaml"}
_DISTRIBUTIONS |= {"coreai": "coreai-core", "sklearn": "scikit-learn"}
_DISTRIBUTIONS |= {
    name: name for name in ("timm", "torchvision", "sentence_transformers", "onnxruntime_qnn", "coreai_torch")
}
_owners = cache(metadata.packages_distributions)
# Used on our behalf, without an import of ours.
_IMPLIED = {
    "transformers": ("tokenizers",),
    "coremltools": ("protobuf",),
    "onnx_ir": ("onnx", "onnxscript", "protobuf"),
}


@cache
def installed_version(package: str) -> str:
    """Gives the version behind an import name, without a build suffix such as +cpu."""
    try:
        return metadata.version(_DISTRIBUTIONS.get(package, package)).partition("+")[0]
    except metadata.PackageNotFoundError:
        owners = [] if package in _DISTRIBUTIONS else sorted(set(_owners().get(package, ())) - {package})
        return ",".join(map(installed_version, owners)) or "absent"


def is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or path.is_relative_to(_STANDARD_LIBRARY)


def relevant_packages(imported: Iterable[str]) -> frozenset[str]:
    """Gives the packages whose versions may change what a job writes, from those that its code imports."""
    own = set(imported) - sys.stdlib_module_names - _NEUTRAL_PACKAGES
    return frozenset(own | {implied for name in own for implied in _IMPLIED.get(name, ())})
