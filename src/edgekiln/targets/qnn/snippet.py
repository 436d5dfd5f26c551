"""Writes the Kotlin code that calls a shipped context binary. It has not been compiled."""

from pathlib import Path

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.targets.qnn.context import folder_of


def snippet(graph: ShippedGraph) -> str:
    (first, signature), *others = graph.functions.items()
    folder = folder_of(Path(graph.artifact))
    files = "".join(f", and `{folder}/{name}.onnx` is {name}" for name, _ in others)
    lines = [
        f"It runs only on the NPU of {graph.needs['soc']}, and `{folder}/` must lie beside it.",
        f"`{graph.artifact}` is {first}{files}.",
        f"The app brings Qualcomm's libraries, those of {graph.needs['compiled_by']} or later.",
        "",
        "```kotlin",
        "import ai.onnxruntime.OnnxTensor",
        "import ai.onnxruntime.OrtEnvironment",
        "import ai.onnxruntime.OrtSession",
        "",
        "val environment = OrtEnvironment.getEnvironment()",
        'environment.registerExecutionProviderLibrary("QNNExecutionProvider", "libonnxruntime_providers_qnn.so")',
        'val devices = environment.epDevices.filter { it.epName == "QNNExecutionProvider" }',
        "val options = OrtSession.SessionOptions()",
        'options.addConfigEntry("session.disable_cpu_ep_fallback", "1")',
        'options.addExecutionProvider(devices, mapOf("backend_type" to "htp"))',
        f'val session = environment.createSession(folder.resolve("{graph.artifact}").path, options)',
        "// Each input is a java.nio buffer of its type.",
        "val inputs = mapOf(",
    ]
    for name, kind in signature.inputs.items():
        shape = ", ".join(map(str, kind.shape or [1]))
        lines.append(f'    "{name}" to OnnxTensor.createTensor(environment, {name}, longArrayOf({shape})),')
    lines += [")", "session.run(inputs).use { outputs ->"]
    lines += [f'    val {name} = outputs["{name}"].get() as OnnxTensor' for name in signature.outputs]
    return "\n".join([*lines, "}", "```"])
