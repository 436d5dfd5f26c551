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
    // The shorter side, or the height and the width.
    val resize: JsonElement,
    val resample: Int,
    val size: List<Int>,
    val roundsCrop: Boolean,
    val output: String,
    val labels: List<String>? = null,
    val isRegression: Boolean = false,
)

/** Does for an image classifier or encoder what edgekiln's Python host does. */
internal class ImageModel(folder: File, graph: Graph, threads: Int) : AutoCloseable {
    val settings = read<ImageSettings>(inside(folder, graph.host).resolve(HostFile.NAME), HostFile.FORMAT)
    val scoresName = if (settings.isRegression) "logits" else "probabilities"
    private val session = Session(folder, graph, threads)

    /** Resizes a picture and cuts out its centre. It gives the planes of red, green and blue, from 0 to 255. */
    fun pixels(picture: Picture): FloatArray {
        val (height, width) = resizedSize(picture)
        if (width.toLong() * height > MAX_PIXELS) throw RefusedInput("The picture is too narrow to resize. Crop it.")
        val (rows, columns) = centre(height, settings.size[0]) to centre(width, settings.size[1])
        return resized(picture, height, width, Filter.entries[settings.resample], rows, columns)
    }

    fun run(pixels: FloatArray) =
        session.run("image", pixels, longArrayOf(1, 3, settings.size[0].toLong(), settings.size[1].toLong()))

    override fun close() = session.close()

    private fun resizedSize(picture: Picture): List<Int> {
        if (settings.resize is JsonArray) return settings.resize.map { it.jsonPrimitive.int }
        val side = settings.resize.jsonPrimitive.int
        val longer = (side.toLong() * maxOf(picture.width, picture.height) / minOf(picture.width, picture.height))
            .coerceAtMost(MAX_PIXELS).toInt()
        return if (picture.width <= picture.height) listOf(longer, side) else listOf(side, longer)
    }

    private fun centre(whole: Int, kept: Int): IntRange {
        val margin = (whole - kept) / 2.0
        val start = (if (settings.roundsCrop) round(margin) else floor(margin)).toInt()
        return start until start + kept
    }
}
