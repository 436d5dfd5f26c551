"""Runs a saved asset with Apple's own runtime, from the coreai-core package. On a Mac this is untested."""

import asyncio
import sys
import time
import weakref
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from coreai.authoring import AIModelAsset
from coreai.runtime import NDArray

from edgekiln.buckets import ascending, bucket_name, bucket_of
from edgekiln.errors import KilnError, first_line
from edgekiln.host.runner import Arrays, Runner, Signature, TensorType

_LAST_CALL_SECONDS = 0.1


class AssetRunner(Runner):
    is_emulated = sys.platform != "darwin"  # Elsewhere it has plain CPU kernels, whose speed says nothing.

    def __init__(self, path: Path) -> None:
        self.path, self.executed_by = path, f"Apple's Core AI runtime (coreai-core {version('coreai-core')}, a beta)"
        self._loop, opened = asyncio.new_event_loop(), AsyncExitStack()
        weakref.finalize(self, _close, self._loop, opened)
        try:
            # Until it is closed, the runtime keeps a compiled copy in a temporary folder.
            self._model = _wait_for(self._loop, opened.enter_async_context(AIModelAsset.load(path).executable()))
            names = [f"L{bucket_name(bucket)}" for bucket in ascending(map(bucket_of, self._model.function_names))]
            self._loaded = {name: self._model.load_function(name) for name in names}
        except (RuntimeError, ValueError, OSError) as error:
            raise KilnError(f"{path}: Core AI cannot load it ({first_line(error)}). Build it again.") from error
        self.functions = {name: _signature(function.desc) for name, function in self._loaded.items()}

    def run(self, function: str, inputs: Arrays) -> Arrays:
        types = self.functions[function].inputs
        given = {name: NDArray(np.array(inputs[name], kind.dtype, order="C")) for name, kind in types.items()}
        outputs = _wait_for(self._loop, self._loaded[function](given))
        return {name: outputs[name].numpy().copy() for name in self.functions[function].outputs}

    def needs(self) -> Mapping[str, Any]:
        return {"minimum_os": "iOS27", "oldest_runtime": "iOS 27 or macOS 27"}


def _wait_for(loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, Any]) -> Any:
    """Runs a coroutine in a thread of its own, as the caller's may be running an event loop, as a notebook's is."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(loop.run_until_complete, call).result()


def _close(loop: asyncio.AbstractEventLoop, opened: AsyncExitStack) -> None:
    """Closing awaits nothing, so it needs no thread, which an ending process could not start."""
    with suppress(StopIteration):
        opened.aclose().send(None)
    loop.close()
    # The runtime's threads free a call's arrays just after it, and abort the process if Python is ending by then.
    time.sleep(_LAST_CALL_SECONDS)


def _signature(described: Any) -> Signature:
    def kind(array: Any) -> TensorType:
        return TensorType(dtype=array.dtype, shape=array.shape)

    return Signature(
        inputs={name: kind(described.input_descriptor(name)) for name in described.input_names},
        outputs={name: kind(described.output_descriptor(name)) for name in described.output_names},
    )
