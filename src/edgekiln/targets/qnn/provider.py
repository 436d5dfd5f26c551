"""Opens onnxruntime sessions on Qualcomm's NPU, which on x86 is its simulator."""

import ctypes
import os
import platform
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library loads.

import onnxruntime
import onnxruntime_qnn

from edgekiln.errors import KilnError, first_line
from edgekiln.targets.qnn.settings import SOCS

VERSION = f"onnxruntime-qnn {onnxruntime_qnn.__version__}"
IS_SIMULATED = platform.machine().lower() in ("x86_64", "amd64")


def open_session(model: Path | bytes, soc: str, config: Mapping[str, str] | None = None) -> Any:
    """It fails if the NPU refuses any operator, which would otherwise quietly run on the CPU."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised too.
    # Its rewrites would move and merge the roundings, which are as the search has simulated them.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {"session.disable_cpu_ep_fallback": "1", **(config or {})}.items():
        options.add_session_config_entry(key, value)
    options.add_provider_for_devices(_devices(), provider_options(soc))
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def provider_options(soc: str) -> dict[str, str]:
    number, version = SOCS[soc]
    chip = {"soc_model": str(number), "htp_arch": str(version)}
    return {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"} | chip


def server_options() -> list[str]:
    """Gives the options that tell the C++ runner where these same libraries are."""
    library = next(iter(sorted(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))), "libonnxruntime.so")
    return ["--onnxruntime", str(library), "--provider", onnxruntime_qnn.get_library_path()]


@cache
def _devices() -> list[Any]:
    name, library = onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path()
    try:
        _load_quietly(onnxruntime_qnn.get_qnn_htp_path())
        onnxruntime.register_execution_provider_library(name, library)
    except Exception as error:  # Its errors share no base class.
        raise KilnError(
            f"{library}: does not load ({first_line(error)}). Use Linux with glibc 2.35 or later."
        ) from error
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]


def _load_quietly(library: str) -> None:
    """The simulator greets on standard output, where `edgekiln run` writes its JSON."""
    flush, kept = ctypes.CDLL(None).fflush, os.dup(1)
    flush(None)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        ctypes.CDLL(library)
    finally:
        flush(None)
        os.dup2(kept, 1)
        os.close(kept)
