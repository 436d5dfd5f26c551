"""Writes the Kotlin code that calls a shipped ONNX file."""

from edgekiln.host.release.manifest import ShippedGraph
from edgekiln.host.runner import DYNAMIC
from edgekiln.targets.snippets import ONNXRUNTIME_IMPORTS, fenced, in_kotlin, onnxruntime_call


def snippet(graph: ShippedGraph) -> str:
    lines = [
        *ONNXRUNTIME_IMPORTS,
        "val environment: OrtEnvironment = OrtEnvironment.getEnvironment().apply { setTelemetry(false) }",
        "",
        "fun open(folder: File): OrtSession =",
        f"    environment.createSession(folder.resolve({in_kotlin(graph.artifact)}).path)",
        "",
        *onnxruntime_call(graph.functions[DYNAMIC]),
    ]
    return f"The app brings `com.microsoft.onnxruntime:onnxruntime-android`.\n\n{fenced('kotlin', lines)}"
