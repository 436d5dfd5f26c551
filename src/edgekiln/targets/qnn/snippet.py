"""Writes the Kotlin code that calls a shipped context binary. It has not run on a phone."""

from pathlib import Path

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import TensorType
from edgekiln.targets.qnn.context import folder_of
from edgekiln.targets.snippets import ONNXRUNTIME_IMPORTS, fenced, in_kotlin, onnxruntime_call

_SETUP = """The app needs three things besides the code:

- In Gradle, `com.microsoft.onnxruntime:onnxruntime-android`, `com.qualcomm.qti:onnxruntime-android-qnn` and
  `com.qualcomm.qti:qnn-runtime`, with Qualcomm's libraries of {compiled_by} or later.
- In Gradle too, `packaging {{ jniLibs.useLegacyPackaging = true }}`, as the NPU loads its libraries from files.
- In the manifest's `<application>`, `<uses-native-library android:name="libcdsprpc.so" android:required="false" />`.

Before it opens a session, it calls `Os.setenv("ADSP_LIBRARY_PATH", applicationInfo.nativeLibraryDir, true)`."""


def snippet(graph: ShippedGraph) -> str:
    (first, signature), *others = graph.functions.items()
    folder = folder_of(Path(graph.artifact))
    files = "".join(f", and `{folder}/{name}.onnx` is {name}" for name, _ in others)
    # The NPU has no scalars.
    inputs = {name: TensorType(dtype=kind.dtype, shape=kind.shape or [1]) for name, kind in signature.inputs.items()}
    code = [
        *ONNXRUNTIME_IMPORTS,
        "val environment: OrtEnvironment = OrtEnvironment.getEnvironment().apply {",
        "    setTelemetry(false)",
        '    registerExecutionProviderLibrary("QNNExecutionProvider", "libonnxruntime_providers_qnn.so")',
        "}",
        "",
        "fun open(folder: File): OrtSession = OrtSession.SessionOptions().use { options ->",
        '    val devices = environment.epDevices.filter { it.epName == "QNNExecutionProvider" }',
        '    options.addConfigEntry("session.disable_cpu_ep_fallback", "1")',
        '    options.addExecutionProvider(devices, mapOf("backend_type" to "htp"))',
        f"    environment.createSession(folder.resolve({in_kotlin(graph.artifact)}).path, options)",
        "}",
        "",
        *onnxruntime_call(signature.model_copy(update={"inputs": inputs})),
    ]
    lines = [
        f"It runs only on the NPU of {graph.needs['soc']}, and `{folder}/` must lie beside it.",
        f"`{graph.artifact}` is {first}{files}.",
        _SETUP.format(compiled_by=graph.needs["compiled_by"]),
        "",
        fenced("kotlin", code),
    ]
    return "\n".join(lines)
