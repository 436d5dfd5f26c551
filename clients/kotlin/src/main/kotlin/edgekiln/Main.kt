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
    when {
        model is ImageModel -> answer(release, model, Picture.read(File(input.text)), input.threshold ?: 0.5f)
        model is ImageTextModel && input.options.isEmpty() -> {
            val file = File(input.text)
            val embedding = if (file.isFile) release.encodeImage(file) else release.encodeText(input.text)
            values("embedding", Tensor(embedding, listOf(embedding.size)), hasRows = false)
        }
        model is ImageTextModel -> {
            val scored = input.options.zip(release.classify(File(input.text), input.options).toList())
            mapOf(
                "labels" to
                    scored.sortedByDescending { it.second }.map { mapOf("label" to it.first, "score" to it.second) },
            )
        }
        (model as TextModel).answersQuestions -> mapOf("text" to release.answer(input.text, input.pair.orEmpty()))
        model.isTagger && input.pair.isNullOrEmpty() -> {
            val windows = model.tagged(input.text)
            val entities = mapOf("entities" to model.entities(windows).map { printed(it, input.text) })
            entities + windows.singleOrNull()?.let { answer(model, it) }.orEmpty()
        }
        !input.pair.isNullOrEmpty() && !model.settings.perToken && release.labelNames.size == 1 ->
            mapOf("score" to release.score(input.text, listOf(input.pair))[0])
        else -> answer(model, model.encode(input.text, input.pair, input.promptName))
    }
}

private fun answer(release: Release, model: ImageModel, picture: Picture, threshold: Float): Map<String, Any?> {
    val (names, settings) = release.labelNames to model.settings
    return when {
        settings.host == "detector" -> {
            val found = release.detect(picture, threshold)
            mapOf("boxes" to found.map { mapOf("label" to it.label, "score" to it.score, "box" to it.box) })
        }
        settings.host == "segmenter" -> {
            val mask = release.segment(picture).labels
            val areas = mask.asList().groupingBy {
                it
            }.eachCount().toSortedMap().entries.sortedByDescending { it.value }
            val shares = areas.map { mapOf("label" to names[it.key], "share" to it.value.toDouble() / mask.size) }
            mapOf("shape" to listOf(picture.height, picture.width), "labels" to shares)
        }
        names.isEmpty() -> values(
            settings.output,
            model.run(picture).getValue(settings.output),
            settings.output != "embedding",
        )
        else -> {
            val scores = release.classify(picture)
            val field = if (settings.isRegression) "score" else "probability"
            val best = scores.indices.sortedByDescending { scores[it] }.take(5)
            mapOf("labels" to best.map { mapOf("label" to names[it], field to Math.rint(scores[it] * 1e4) / 1e4) })
        }
    }
}

/** Python counts code points. */
private fun printed(label: Label, whole: String): Map<String, Any?> {
    val (start, end) = listOf(label.start, label.end).map { place -> place?.let { whole.codePointCount(0, it) } }
    return mapOf("label" to label.label, "score" to label.score, "text" to label.text, "start" to start, "end" to end)
        .filterValues { it != null }
}

private fun answer(model: TextModel, encoded: Encoded): Map<String, Any?> {
    val settings = model.settings
    if (settings.output != "logits") return values(settings.output, encoded.output, settings.perToken)
    val texts = encoded.tokens.mapNotNull { it.text?.let(encoded.texts::get) }
    val labels = model.labels(encoded).mapIndexed { index, it -> printed(it, texts.getOrElse(index) { "" }) }
    if (settings.perToken || settings.scoring !in listOf("softmax", "sigmoid")) return mapOf("labels" to labels)
    val shares = settings.labels.orEmpty().zip(model.scores(encoded.output.values).toList())
    return mapOf("labels" to labels, "probabilities" to shares.toMap())
}

private fun values(name: String, output: Tensor, hasRows: Boolean) = when {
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
