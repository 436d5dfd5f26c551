package edgekiln

import android.content.res.AssetManager
import java.io.File
import java.io.InputStream
import java.util.concurrent.locks.ReentrantReadWriteLock
import kotlin.concurrent.read
import kotlin.concurrent.write

/**
 * An edgekiln release for ONNX: a text encoder with any head, an image classifier or an image encoder.
 *
 * Open it once, and call it from any number of threads. Each method gives what the Python host's of that name gives.
 */
class Release private constructor(private val folder: File, name: String?, threads: Int) : AutoCloseable {
    private val manifest = Manifest.of(folder).also { checkFiles(folder, it) }
    private val name = name ?: manifest.graphs.keys.singleOrNull()
        ?: throw UnsupportedRelease("$folder holds the graphs ${manifest.graphs.keys}. Name the one to open.")
    private val graph = manifest.graphs[this.name]
        ?: throw UnsupportedRelease("$folder has no graph '$name'. Name one of ${manifest.graphs.keys}.")
    private val model: AutoCloseable = load(threads)
    private val lock = ReentrantReadWriteLock()
    private var isClosed = false

    /** The names of a classifier's or a tagger's labels, in the order of its scores. */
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
        it.run(it.pixels(picture)).getValue(it.scoresName).values
    }

    fun classify(image: File) = classify(Picture.read(image))

    /** Gives a picture's embedding or hidden states. A classifier gives its logits. */
    fun encode(picture: Picture): FloatArray =
        withImage { it.run(it.pixels(picture)).getValue(it.settings.output).values }

    fun encode(image: File) = encode(Picture.read(image))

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

    private fun <T> withText(work: (TextModel) -> T): T =
        withModel { work(it as? TextModel ?: throw UnsupportedRelease("This release takes pictures. Give it one.")) }

    private fun <T> withImage(work: (ImageModel) -> T): T =
        withModel { work(it as? ImageModel ?: throw UnsupportedRelease("This release takes texts. Give it one.")) }

    private fun encodeBehind(text: String, vararg prompts: String) =
        encode(text, null, withText { model -> prompts.firstOrNull { it in model.settings.prompts } })

    private fun load(threads: Int): AutoCloseable {
        val kind = manifest.runtime ?: manifest.target
        if (kind != "onnx") throw UnsupportedRelease("$folder is for $kind. Build a release with `target: onnx`.")
        val settings = read<HostFile>(inside(folder, graph.host).resolve(HostFile.NAME), HostFile.FORMAT)
        return when (settings.ownClass ?: settings.host) {
            "text-encoder", "sentence-embedding", "question-answering" -> TextModel(folder, graph, threads)
            "image" -> ImageModel(folder, graph, threads)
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
