package edgekiln

import kotlinx.serialization.Serializable
import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.int
import kotlinx.serialization.json.jsonPrimitive
import java.io.File
import kotlin.math.floor
import kotlin.math.round

@Serializable
internal class ImageSettings(
    val host: String,
    // The shorter side, or the height and the width.
    val resize: JsonElement,
    val resample: Int,
    val size: List<Int>,
    val roundsCrop: Boolean,
    val output: String,
    val labels: List<String>? = null,
    val isRegression: Boolean = false,
    val longest: Int? = null,
    // The rest is a detector's.
    val oneLabelEach: Boolean = false,
    val most: Int = 0,
    val mostPerLabel: Int? = null,
    val nmsOverlap: Float? = null,
    val lowestScore: Float = 0f,
)

/** Prepares pictures as edgekiln's Python host does, and runs a graph on them. */
internal class ImageModel(folder: File, graph: Graph, threads: Int) : AutoCloseable {
    val settings = read<ImageSettings>(inside(folder, graph.host).resolve(HostFile.NAME), HostFile.FORMAT)
    val scoresName = if (settings.isRegression) "logits" else "probabilities"
    private val session = Session(folder, graph, threads)

    /** Gives the graph's inputs. `image` is the planes of red, green and blue, from 0 to 255. */
    fun inputs(picture: Picture): Map<String, Tensor> {
        val (height, width) = resizedSize(picture)
        if (width.toLong() * height !in
            1..MAX_PIXELS
        ) {
            throw RefusedInput("The picture is too narrow to resize. Crop it.")
        }
        val pixels = when (val filter = Filter.entries.getOrNull(settings.resample)) {
            null -> (0..2).map { index ->
                val plane = picture.channel(index)
                stretched(listOf(picture.height, picture.width), height, width) {
                    (plane[it].toInt() and 255).toFloat()
                }
            }.reduce(FloatArray::plus)
            else -> resized(
                picture,
                height,
                width,
                filter,
                kept(height, settings.size[0]),
                kept(width, settings.size[1]),
            )
        }
        val image = "image" to Tensor(pixels, listOf(1, 3) + settings.size)
        val extent = "extent" to Tensor(floatArrayOf(height.toFloat(), width.toFloat()), listOf(1, 2))
        return if (settings.longest == null) mapOf(image) else mapOf(image, extent)
    }

    fun run(picture: Picture) = session.run(inputs(picture))

    override fun close() = session.close()

    private fun resizedSize(picture: Picture): List<Int> {
        if (settings.resize is JsonArray) return settings.resize.map { it.jsonPrimitive.int }
        val (short, long) = listOf(picture.width, picture.height).sorted()
        val (side, longest) = settings.resize.jsonPrimitive.int to settings.longest
        val isLimited = longest != null && long.toDouble() / short * side > longest
        val exact = if (isLimited) longest.toDouble() * short / long else side.toDouble()
        val isKept = longest != null && short == round(exact).toInt()
        val sides =
            listOf(
                round(exact).toInt(),
                if (isKept) minOf(long, settings.size.max()) else (exact * long / short).toInt(),
            )
        return if (picture.width <= picture.height) sides.asReversed() else sides
    }

    /** Gives the part of an axis that the graph takes: its centre, or on a canvas its start. */
    private fun kept(whole: Int, count: Int): IntRange {
        val margin = if (settings.longest == null) (whole - count) / 2.0 else 0.0
        val start = (if (settings.roundsCrop) round(margin) else floor(margin)).toInt()
        return start until start + count
    }
}
