"""Writes the Kotlin code that has onnxruntime-genai answer with a shipped folder."""

from edgekiln.host.release.manifest import ShippedGraph


def snippet(graph: ShippedGraph) -> str:
    return """The app brings onnxruntime-genai's Android library, and this folder is its model. It fills
the file's inputs itself: `input_ids`, `attention_mask`, and each layer's `key` and `value` under `past_key_values`.
It takes one sequence at a time, without padding.

```kotlin
import ai.onnxruntime.genai.*
import java.io.File

fun open(folder: File): Model {
    GenAI.setTelemetry(false)
    return Model(folder.path)
}

/** Frame the prompt as above, or with `tokenizer.applyChatTemplate(null, messagesAsJson, null, true)`. */
fun generate(model: Model, tokenizer: Tokenizer, prompt: String): String =
    GeneratorParams(model).use { settings ->
        Generator(model, settings).use { generator ->
            tokenizer.encode(prompt).use(generator::appendTokenSequences)
            val start = generator.tokenCount().toInt()
            while (!generator.isDone) generator.generateNextToken()
            tokenizer.decode(generator.getSequence(0).drop(start).toIntArray()).trimStart()
        }
    }
```"""
