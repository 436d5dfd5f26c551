// The entry point through which edgekiln's commands and its gate call this library. An app needs none of it.

package edgekiln

import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonNull
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.JsonPrimitive
import java.io.File

/** Takes `run` or `self-test`, a release's folder and a graph. `run` answers each line of JSON that it reads. */
fun main(arguments: Array<String>) {
    val (command, folder, graph) = arguments
    val threads = System.getenv("OMP_NUM_THREADS")?.toIntOrNull() ?: 0
    printing {
        Release.open(File(folder), graph.ifEmpty { null }, threads).use { release ->
            if (command == "self-test") return@use mapOf("vectors" to release.selfTest())
            System.`in`.bufferedReader().forEachLine { printing { answer(release, json.decodeFromString(it)) } }
            null
        }
    }
}

private fun printing(work: () -> Map<String, Any?>?) {
    val result = try {
        work() ?: return
    } catch (error: ReleaseException) {
        mapOf("error" to error.message, "failures" to (error as? SelfTestFailed)?.failures)
    }
    System.out.write("${asJson(result)}\n".toByteArray())
    System.out.flush()
}

private fun answer(release: Release, input: Input): Map<String, Any?> = release.withModel { model ->
    val names = release.labelNames
    when {
        model is ImageModel && names.isEmpty() -> {
            val output = model.run(model.pixels(Picture.read(File(input.text)))).getValue(model.settings.output)
            values(model.settings.output, output, hasRows = model.settings.output != "embedding")
        }
        model is ImageModel -> {
            val scores = release.classify(File(input.text))
            val field = if (model.settings.isRegression) "score" else "probability"
            val best = scores.indices.sortedByDescending { scores[it] }.take(5)
            mapOf("labels" to best.map { mapOf("label" to names[it], field to Math.rint(scores[it] * 1e4) / 1e4) })
        }
        (model as TextModel).answersQuestions -> mapOf("text" to release.answer(input.text, input.pair.orEmpty()))
        !input.pair.isNullOrEmpty() && !model.settings.perToken && names.size == 1 ->
            mapOf("score" to release.score(input.text, listOf(input.pair))[0])
        else -> answer(model, model.encode(input.text, input.pair, input.promptName))
    }
}

private fun answer(model: TextModel, encoded: Encoded): Map<String, Any?> {
    val settings = model.settings
    if (settings.output != "logits") return values(settings.output, encoded.output, settings.perToken)
    val tokens = encoded.tokens.filter { it.text != null }
    val labels = model.labels(encoded).mapIndexed { index, it ->
        // Python counts code points.
        val place = it.text?.let { text ->
            mapOf(
                "text" to text,
                "start" to tokens[index].start,
                "end" to tokens[index].end,
            )
        }
        mapOf("label" to it.label, "score" to it.score).filterValues { it != null } + place.orEmpty()
    }
    if (settings.perToken || settings.scoring !in listOf("softmax", "sigmoid")) return mapOf("labels" to labels)
    val shares = settings.labels.orEmpty().zip(model.scores(encoded.output.values).toList())
    return mapOf("labels" to labels, "probabilities" to shares.toMap())
}

private fun values(name: String, output: Output, hasRows: Boolean) = when {
    hasRows -> mapOf("shape" to listOf(output.rows, output.width), name to output.values.toList().chunked(output.width))
    else -> mapOf("shape" to listOf(output.values.size), name to output.values.toList())
}

private fun asJson(value: Any?): JsonElement = when (value) {
    is Map<*, *> -> JsonObject(value.entries.associate { it.key.toString() to asJson(it.value) })
    is List<*> -> JsonArray(value.map(::asJson))
    is Float -> JsonPrimitive(value.toDouble())
    is Number -> JsonPrimitive(value)
    null -> JsonNull
    else -> JsonPrimitive(value.toString())
}
