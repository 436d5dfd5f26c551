// Takes a test vector's input to its answer, as the `observe` of each of edgekiln's Python hosts does.

package edgekiln

import java.io.File

// A vector has the labels of so many of a mask's rows and columns.
private const val GRID = 6

internal class Observed(
    val arrays: Map<String, FloatArray>,
    val tokens: List<Token> = emptyList(),
    val answer: List<String> = emptyList(),
    val spans: List<List<Int>> = emptyList(),
    val entities: List<String> = emptyList(),
)

internal fun observe(model: AutoCloseable, input: Input, files: File): Observed {
    if (model is TextModel) return observe(model, input)
    val picture = input.file?.let { Picture.read(inside(files, it)) }
    if (model is ImageModel) return observe(model, picture ?: throw RefusedInput("The vector has no picture."))
    if (picture == null) {
        return Observed(
            mapOf("embedding" to (model as ImageTextModel).encodeText(input.text)),
            model.tokens(input.text),
        )
    }
    val embedding = (model as ImageTextModel).encodeImage(picture)
    val arrays = mapOf("embedding" to embedding, "pixels" to model.vision.inputs(picture).getValue("image").values)
    if (input.options.isEmpty()) return Observed(arrays)
    val logits = model.logits(embedding, input.options, TEMPLATE)
    val scores = mapOf("logits" to logits, "scores" to applied(model.settings.scoring, logits))
    return Observed(arrays + scores, answer = listOf(input.options[logits.best()]))
}

private fun observe(model: ImageModel, picture: Picture): Observed {
    val (outputs, labels) = model.run(picture) to model.settings.labels.orEmpty()
    val arrays = outputs.mapValues { it.value.values } + ("pixels" to model.inputs(picture).getValue("image").values)
    return when (model.settings.host) {
        "detector" -> {
            val (boxes, scores) = outputs.getValue("boxes") to outputs.getValue("scores")
            val best = List(scores.rows) { scores.row(it).max() }
            val total = maxOf(best.sum(), 1e-30f)
            val mean = List(4) { side -> best.indices.map { best[it] * boxes.values[4 * it + side] }.sum() / total }
            val summary = mapOf("best_scores" to best.sortedDescending(), "mean_box" to inPixels(mean, picture))
            val found = detections(outputs, picture, model.settings, 0.5f).map { it.label }.sorted()
            Observed(arrays + summary.mapValues { it.value.toFloatArray() }, answer = listOf(found.joinToString("|")))
        }
        "segmenter" -> {
            val mask = maskOf(outputs.getValue("logits"), picture)
            val (rows, columns) = listOf(mask.height, mask.width).map { size ->
                List(GRID) {
                    (2 * it + 1) * size /
                        (2 * GRID)
                }
            }
            Observed(
                arrays,
                answer = rows.flatMap { row ->
                    columns.map { labels[mask.labels[row * mask.width + it]] }
                },
            )
        }
        else -> Observed(
            arrays,
            answer = listOfNotNull(model.settings.labels?.get(arrays.getValue(model.scoresName).best())),
        )
    }
}

private fun observe(model: TextModel, input: Input): Observed {
    if (model.answersQuestions) {
        val (answer, windows) = model.answer(input.text, input.pair.orEmpty())
        val logits = windows.map { it.output.values }.reduce(FloatArray::plus)
        return Observed(mapOf("output" to logits), windows.flatMap { it.tokens }, listOf(answer.trim()))
    }
    val encoded = model.encode(input.text, input.pair, input.promptName)
    val output = encoded.output.values
    if (model.settings.output != "logits") return Observed(mapOf("output" to output), encoded.tokens)
    val labels = model.labels(encoded).map { it.label }
    if (!model.settings.perToken) {
        val arrays = mapOf("output" to output, "scores" to model.scores(output), "ranking" to model.ranking(output))
        return Observed(arrays, encoded.tokens, labels.take(1))
    }
    val spans = encoded.tokens.filter { it.text != null }.map { listOf(it.start, it.end) }
    val entities = if (model.isTagger && encoded.texts.size == 1) model.entities(listOf(encoded)) else emptyList()
    return Observed(mapOf("output" to output), encoded.tokens, labels, spans, entities.map { it.label })
}
