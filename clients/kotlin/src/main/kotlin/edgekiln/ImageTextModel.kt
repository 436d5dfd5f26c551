package edgekiln

import kotlinx.serialization.Serializable
import java.io.File
import java.util.concurrent.ConcurrentHashMap

internal const val TEMPLATE = "This is a photo of {}."
private const val REMEMBERED = 4096

@Serializable
internal class TextTowerSettings(
    val length: Int,
    val padId: Int,
    val frames: List<List<List<Int>>>,
    val splitsSpecialTokens: Boolean,
    val scoring: String,
)

/** Does for the two towers of CLIP or SigLIP what edgekiln's Python host does. */
internal class ImageTextModel(folder: File, graph: Graph, val vision: ImageModel, threads: Int) : AutoCloseable {
    val settings = read<TextTowerSettings>(inside(folder, graph.host).resolve(HostFile.NAME), HostFile.FORMAT)
    private val names = graph.functions.getValue("forward").inputs.keys
    private val tokenizer =
        Tokenizer(inside(folder, graph.host).resolve("tokenizer.json"), settings.splitsSpecialTokens)
    private val session = runCatching { Session(folder, graph, threads) }.onFailure { tokenizer.close() }.getOrThrow()
    private val readouts = ConcurrentHashMap<String, FloatArray>()

    fun tokens(text: String) = Frame(settings.frames[0]).run {
        around(listOf(tokenizer.tokens(text, withPlaces = false).take(settings.length - size)))
    }

    fun encodeText(text: String) = run(text).getValue("embedding").values

    fun encodeImage(picture: Picture) = vision.run(picture).getValue("embedding").values

    /** The [embedding] is a picture's. The same labels are embedded once. */
    fun logits(embedding: FloatArray, labels: List<String>, template: String): FloatArray {
        if (labels.isEmpty() || "{}" !in template) throw RefusedInput("Give a list of labels, and a template with {}.")
        if (readouts.size > REMEMBERED) readouts.clear()
        return labels.map { template.replace("{}", it) }.map { text ->
            val readout = readouts.getOrPut(text) { run(text).getValue("readout").values }
            (readout.last() + embedding.indices.sumOf { readout[it].toDouble() * embedding[it] }).toFloat()
        }.toFloatArray()
    }

    override fun close() = listOf(session, tokenizer, vision).forEach { it.close() }

    private fun run(text: String): Map<String, Tensor> {
        val tokens = tokens(text)
        val ids = LongArray(settings.length) { (tokens.getOrNull(it)?.id ?: settings.padId).toLong() }
        val mask = LongArray(settings.length) { if (it < tokens.size) 1 else 0 }
        return session.runRows(names.associateWith { if (it == "input_ids") ids else mask })
    }
}
