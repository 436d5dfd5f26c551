"""Writes the Kotlin code with which an app hands a speech release to sherpa-onnx."""

from edgekiln.host.files import TOKENS
from edgekiln.host.release.manifest import ShippedGraph


def path(name: str) -> str:
    return f'folder.resolve("{name}").path'


def kotlin(graph: ShippedGraph, model: str, features: str = "FeatureConfig()") -> str:
    """`model` is the argument of its OfflineModelConfig that names the files."""
    return f"""Add sherpa-onnx's Android library to the app.

```kotlin
import com.k2fsa.sherpa.onnx.*
import java.io.File

fun open(folder: File): OfflineRecognizer {{
    val model = OfflineModelConfig(
        {model},
        tokens = {path(f"{graph.host}/{TOKENS}")},
    )
    return OfflineRecognizer(config = OfflineRecognizerConfig({features}, model))
}}

fun transcribe(recognizer: OfflineRecognizer, samples: FloatArray, sampleRate: Int): String {{
    val stream = recognizer.createStream()
    try {{
        stream.acceptWaveform(samples, sampleRate)
        recognizer.decode(stream)
        return recognizer.getResult(stream).text.trim().replace(Regex("\\\\s+"), " ")
    }} finally {{
        stream.release()
    }}
}}
```"""
