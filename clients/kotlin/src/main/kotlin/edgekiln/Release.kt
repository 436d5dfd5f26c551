package edgekiln

import android.content.res.AssetManager
import java.io.File
import java.io.InputStream
import java.util.concurrent.locks.ReentrantReadWriteLock
import kotlin.concurrent.read
import kotlin.concurrent.write

/**
 * An edgekiln release for ONNX: a text encoder with any head, or a model of pictures.
 *
 * Open it once, and call it from any number of threads. Each method gives what the Python host's of that name gives.
 */
class Release private constructor(private val folder: File, name: String?, threads: Int) : AutoCloseable {
    private val manifest = Manifest.of(folder).also { checkFiles(folder, it) }
    private val name =
        name ?: (manifest.graphs.keys - manifest.graphs.values.mapNotNull { it.encoder }.toSet()).singleOrNull()
            ?: throw UnsupportedRelease("$folder holds the graphs ${manifest.graphs.keys}. Name the one to open.")
    private val graph = manifest.graphs[this.name]
        ?: throw UnsupportedRelease("$folder has no graph '$name'. Name one of ${manifest.graphs.keys}.")
    private val model: AutoCloseable = load(threads)
    private val lock = ReentrantReadWriteLock()
    private var isClosed = false

    /** The names of the model's labels, in the order of its scores. */
    val labelNames: List<String> =
        ((model as? TextModel)?.settings?.labels ?: (model as? ImageModel)?.settings?.labels).orEmpty()

    /** Gives a text's embedding or logits. A model without such a head gives each token's row, one after another. */
    @JvmOverloads
    fun encode(text: String, pair: String? = null, promptName: String? = null): FloatArray =
        withText { it.encode(text, pair, promptName).output.values }

    fun encodeQuery(text: String) = encodeBehind(text, "query")

    fun encodeDocument(text: String) = encodeBehind(text, "document", "passage", "corpus")

    /** Gives the best label, or that of each token. Where labels do not exclude each other, it lists them all. */
    @JvmOverloads
    fun labels(text: String, pair: String? = null): List<Label> = withText { it.labels(it.encode(text, pair, null)) }

    /** Gives a tagger's entities in a text of any length, each with its place. */
    fun entities(text: String): List<Label> = withText { it.entities(it.tagged(text)) }

    /** Gives a reranker's score for each document. */
    fun score(query: String, documents: List<String>): FloatArray = withText { model ->
        if (model.settings.perToken || labelNames.size != 1) {
            throw UnsupportedRelease("This release gives no single score for two texts. Use labels() or encode().")
        }
        documents.map { model.ranking(model.encode(query, it, null).output.values)[0] }.toFloatArray()
    }

    /** Gives the part of the context that answers the question. */
    fun answer(question: String, context: String): String = withText { it.answer(question, context).first }

    /** Gives a probability for each of [labelNames], or a regression's values. */
    fun classify(picture: Picture): FloatArray = withImage {
        if (labelNames.isEmpty()) throw UnsupportedRelease("This release has no labels. Use encode().")
        it.run(picture).getValue(it.scoresName).values
    }

    fun classify(image: File) = classify(Picture.read(image))

    /** Gives a picture's embedding or hidden states. A classifier gives its logits. */
    fun encode(picture: Picture): FloatArray = withImage { it.run(picture).getValue(it.settings.output).values }

    fun encode(image: File) = encode(Picture.read(image))

    /** Gives the objects whose score is above the [threshold], the best first. */
    @JvmOverloads
    fun detect(picture: Picture, threshold: Float = 0.5f): List<Detection> =
        withImage("detector") { detections(it.run(picture), picture, it.settings, threshold) }

    @JvmOverloads
    fun detect(image: File, threshold: Float = 0.5f) = detect(Picture.read(image), threshold)

    /** Gives each pixel's label. */
    fun segment(picture: Picture): Mask = withImage("segmenter") { maskOf(it.run(picture).getValue("logits"), picture) }

    fun segment(image: File) = segment(Picture.read(image))

    /** Gives a unit vector, whose dot product with that of a text says how well the two match. */
    fun encodeImage(picture: Picture): FloatArray = withTowers { it.encodeImage(picture) }

    fun encodeImage(image: File) = encodeImage(Picture.read(image))

    /** Gives a unit vector. A text that is too long is cut. */
    fun encodeText(text: String): FloatArray = withTowers { it.encodeText(text) }

    /** Gives a probability for each of the [labels], which are put into the [template]. */
    @JvmOverloads
    fun classify(picture: Picture, labels: List<String>, template: String = TEMPLATE): FloatArray =
        withTowers { applied(it.settings.scoring, it.logits(it.encodeImage(picture), labels, template)) }

    @JvmOverloads
    fun classify(image: File, labels: List<String>, template: String = TEMPLATE) =
        classify(Picture.read(image), labels, template)

    /** Replays the release's test vectors on this device, and gives their number. It throws [SelfTestFailed]. */
    fun selfTest(): Int = withModel { replay(folder, name, graph, it, labelNames) }

    /** Waits for the calls that are under way. */
    override fun close() = lock.write {
        if (!isClosed) model.close()
        isClosed = true
    }

    internal fun <T> withModel(work: (AutoCloseable) -> T): T = lock.read {
        if (isClosed) throw ReleaseClosed()
        work(model)
    }

    private fun <T> withText(work: (TextModel) -> T): T = withModel { work(it as? TextModel ?: lacking()) }

    private fun <T> withImage(host: String = "image", work: (ImageModel) -> T): T =
        withModel { model -> work((model as? ImageModel)?.takeIf { it.settings.host == host } ?: lacking()) }

    private fun <T> withTowers(work: (ImageTextModel) -> T): T = withModel { work(it as? ImageTextModel ?: lacking()) }

    private fun lacking(): Nothing =
        throw UnsupportedRelease("This release has no such method. Its README.md shows the one to call.")

    private fun encodeBehind(text: String, vararg prompts: String) =
        encode(text, null, withText { model -> prompts.firstOrNull { it in model.settings.prompts } })

    private fun load(threads: Int): AutoCloseable {
        val kind = manifest.runtime ?: manifest.target
        if (kind != "onnx") throw UnsupportedRelease("$folder is for $kind. Build a release with `target: onnx`.")
        val settings = read<HostFile>(inside(folder, graph.host).resolve(HostFile.NAME), HostFile.FORMAT)
        return when (settings.ownClass ?: settings.host) {
            "text-encoder", "sentence-embedding", "question-answering" -> TextModel(folder, graph, threads)
            "image", "detector", "segmenter" -> ImageModel(folder, graph, threads)
            "image-text" -> {
                val vision = ImageModel(folder, manifest.graphs.getValue(graph.encoder.orEmpty()), threads)
                runCatching { ImageTextModel(folder, graph, vision, threads) }.onFailure { vision.close() }.getOrThrow()
            }
            else -> throw UnsupportedRelease("This library has no host for '${settings.host}'. See the README.md.")
        }
    }

    companion object {
        /** Checks every file's hash. Name the [graph] if there are several. With 0 [threads], onnxruntime chooses. */
        @JvmStatic
        @JvmOverloads
        fun open(folder: File, graph: String? = null, threads: Int = 0) = Release(folder, graph, threads)

        /** Opens the folder [path] of an app's assets, by way of a copy under [cache], such as `context.cacheDir`. */
        @JvmStatic
        @JvmOverloads
        fun open(assets: AssetManager, path: String, cache: File, graph: String? = null, threads: Int = 0) =
            open(path, cache, graph, threads) { assets.open(if (path.isEmpty()) it else "${path.trimEnd('/')}/$it") }

        /** Opens a release from any other place, of which [read] gives a file by its name. */
        @JvmStatic
        fun open(name: String, cache: File, graph: String? = null, threads: Int = 0, read: (String) -> InputStream) =
            Release(unpacked(cache, name, read), graph, threads)
    }
}
