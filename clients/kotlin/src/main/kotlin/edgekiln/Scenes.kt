// Reads a detector's and a segmenter's outputs, as edgekiln's Python hosts do.

package edgekiln

/** The [box] is x0, y0, x1 and y1, in the upright picture's pixels. */
data class Detection(val label: String, val score: Float, val box: List<Float>)

/** [labels] has each pixel's index in the release's label names, row by row. */
class Mask(val width: Int, val height: Int, val labels: IntArray)

private class Candidate(val label: Int, val score: Float, val box: FloatArray)

internal fun detections(
    outputs: Map<String, Tensor>,
    picture: Picture,
    settings: ImageSettings,
    threshold: Float,
): List<Detection> {
    if (threshold !in 0f..1f) throw RefusedInput("The threshold is $threshold. Give one from 0 to 1.")
    val (boxes, scores) = outputs.getValue("boxes") to outputs.getValue("scores")
    val found = (0 until scores.rows).flatMap { index ->
        val row = scores.row(index)
        (if (settings.oneLabelEach) listOf(row.best()) else row.indices)
            .filter { row[it] > maxOf(threshold, settings.lowestScore) }
            .map { Candidate(it, row[it], boxes.row(index)) }
    }.sortedByDescending { it.score }
    val kept = settings.nmsOverlap?.let { limit ->
        found.groupBy { it.label }.values.flatMap { unsuppressed(it.take(settings.mostPerLabel ?: it.size), limit) }
    }?.toSet()
    return found.filter { kept == null || it in kept }.take(settings.most).map {
        Detection(settings.labels.orEmpty()[it.label], it.score, inPixels(it.box.toList(), picture))
    }
}

internal fun inPixels(box: List<Float>, picture: Picture) =
    box.mapIndexed { index, share -> share * if (index % 2 == 0) picture.width else picture.height }

/** Goes plane by plane, as all of them at a photograph's size would take gigabytes. */
internal fun maskOf(logits: Tensor, picture: Picture): Mask {
    val (_, count, height, width) = logits.shape
    val labels = IntArray(picture.argb.size)
    val best = FloatArray(labels.size) { Float.NEGATIVE_INFINITY }
    for (label in 0 until count) {
        val start = label * height * width
        val plane = stretched(listOf(height, width), picture.height, picture.width) { logits.values[start + it] }
        for (at in plane.indices) {
            if (plane[at] > best[at]) {
                best[at] = plane[at]
                labels[at] = label
            }
        }
    }
    return Mask(picture.width, picture.height, labels)
}

private fun unsuppressed(candidates: List<Candidate>, limit: Float) = buildList<Candidate> {
    for (each in candidates) if (all { overlap(it.box, each.box) <= limit }) add(each)
}

private fun overlap(one: FloatArray, other: FloatArray): Float {
    fun area(box: FloatArray) = (box[2] - box[0]) * (box[3] - box[1])
    val (across, down) = (0..1).map { maxOf(minOf(one[it + 2], other[it + 2]) - maxOf(one[it], other[it]), 0f) }
    return across * down / maxOf(area(one) + area(other) - across * down, 1e-30f)
}
