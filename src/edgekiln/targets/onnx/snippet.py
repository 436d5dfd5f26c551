"""Writes the Kotlin code that calls a shipped ONNX file. It has not been compiled."""

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import DYNAMIC


def snippet(graph: ShippedGraph) -> str:
    signature = graph.functions[DYNAMIC]
    lines = [
        "import ai.onnxruntime.OnnxTensor",
        "import ai.onnxruntime.OrtEnvironment",
        "",
        "val environment = OrtEnvironment.getEnvironment()",
        f'val session = environment.createSession(folder.resolve("{graph.artifact}").path)',
        "// Each input is a java.nio buffer of its type. The sizes that vary are Longs.",
        "val inputs = mapOf(",
    ]
    for name, kind in signature.inputs.items():
        shape = ", ".join(str(size) if size > 0 else f"{name}_size{axis}" for axis, size in enumerate(kind.shape))
        lines.append(f'    "{name}" to OnnxTensor.createTensor(environment, {name}, longArrayOf({shape})),')
    lines += [")", "session.run(inputs).use { outputs ->"]
    lines += [f'    val {name} = outputs["{name}"].get() as OnnxTensor' for name in signature.outputs]
    return "\n".join(["```kotlin", *lines, "}", "```"])
