package edgekiln

import kotlinx.serialization.Serializable
import java.io.File
import kotlin.math.exp
import kotlin.math.tanh

/** A label with its score. For a token, [start] and [end] say where its [text] lies, as `substring` counts. */
data class Label(
    val label: String,
    val score: Float?,
    val text: String? = null,
    val start: Int? = null,
    val end: Int? = null,
)

@Serializable
internal class TextSettings(
    val host: String,
    val output: String,
    val perToken: Boolean,
    val truncationSide: String,
    val frames: List<List<List<Int>>> = emptyList(),
    val labels: List<String>? = null,
    val maxTokens: Int? = null,
    val pairs: Boolean = false,
    val activation: String? = null,
    val scoring: String? = null,
    val splitsSpecialTokens: Boolean = false,
    val prompts: Map<String, String> = emptyMap(),
    val defaultPromptName: String? = null,
    val specialIds: List<Int> = emptyList(),
    val unknownId: Int? = null,
    val marksPieces: Boolean = false,
)

/** Holds one call: the [texts] as they were tokenized, their [tokens], and what the model gave. */
internal class Encoded(val texts: List<String>, val tokens: List<Token>, val output: Tensor)

/** Does for a text encoder what edgekiln's Python host does. */
internal class TextModel(folder: File, graph: Graph, threads: Int) : AutoCloseable {
    val settings = read<TextSettings>(inside(folder, graph.host).resolve(HostFile.NAME), HostFile.FORMAT)
    val isEmbedder = settings.host == "sentence-embedding"
    val answersQuestions = settings.host == "question-answering"
    val isTagger = settings.perToken && settings.labels != null
    private val signature = graph.functions.getValue("forward")
    private val limit = (signature.tried.values + listOfNotNull(signature.maxLength, settings.maxTokens))
        .minOrNull() ?: Int.MAX_VALUE
    private val overlap = minOf(limit / 4, 128)
    private val truncates = graph.truncate || (isEmbedder && limit == settings.maxTokens)
    private val frames = settings.frames.map(::Frame).ifEmpty {
        throw UnsupportedRelease("$folder is from before this library. Build it again with today's edgekiln.")
    }
    private val tokenizer =
        Tokenizer(inside(folder, graph.host).resolve("tokenizer.json"), settings.splitsSpecialTokens)
    private val session = runCatching { Session(folder, graph, threads) }.onFailure { tokenizer.close() }.getOrThrow()

    fun encode(text: String, pair: String?, promptName: String?): Encoded {
        if (!pair.isNullOrEmpty() && !settings.pairs) throw RefusedInput("This release takes one text. Give no pair.")
        val prompt = (promptName ?: settings.defaultPromptName)?.let {
            settings.prompts[it] ?: throw RefusedInput("There is no prompt '$it'. Use one of ${settings.prompts.keys}.")
        }.orEmpty()
        val texts = listOfNotNull(prompt + text, pair?.ifEmpty { null })
        val frame = frames[texts.size - 1]
        var pieces = texts.map(::tokens)
        val count = frame.size + pieces.sumOf { it.size }
        if (count == 0 || (count > limit && !truncates) || frame.size > limit) {
            throw RefusedInput("The input has $count tokens, and this release takes 1 to $limit. Split the text.")
        }
        if (count > limit) pieces = cut(pieces, limit - frame.size, fromTheLeft = settings.truncationSide == "left")
        return call(texts, frame.around(pieces), unpooled = if (prompt.isEmpty()) 0 else promptLength(prompt))
    }

    fun labels(encoded: Encoded): List<Label> {
        if (settings.output != "logits" || answersQuestions) {
            throw UnsupportedRelease("This release has no head that gives labels. Use encode() or answer().")
        }
        if (!settings.perToken) {
            val logits = encoded.output.values
            val all = logits.indices.sortedByDescending { logits[it] }
            return (if (settings.scoring in listOf("none", "sigmoid")) all else all.take(1)).map { label(logits, it) }
        }
        return encoded.tokens.withIndex().filter { it.value.text != null }.map { (index, token) ->
            val logits = encoded.output.row(index)
            val text = encoded.texts[token.text!!]
            val (start, end) = listOf(token.start, token.end).map { text.offsetByCodePoints(0, it) }
            label(logits, logits.best()).copy(text = text.substring(start, end), start = start, end = end)
        }
    }

    /** Splits tokens as the tokenizer does, which starts from the end if it truncates on the left. */
    private fun windowsOf(given: List<Token>, room: Int): List<List<Token>> = when {
        given.size <= room -> listOf(given)
        settings.truncationSide == "left" -> windows(given.asReversed(), room, overlap).map { it.asReversed() }
        else -> windows(given, room, overlap)
    }

    /** Reads a text of any length in windows that overlap, and gives what each has. */
    fun tagged(text: String): List<Encoded> {
        if (!isTagger) throw UnsupportedRelease("This release tags no tokens. Use labels() or encode().")
        val (given, room) = tokens(text) to limit - frames[0].size
        val parts = windowsOf(given, room)
        return parts.map { frames[0].around(listOf(it)) }.filter { it.isNotEmpty() }.map { call(listOf(text), it, 0) }
    }

    fun entities(windows: List<Encoded>): List<Label> {
        val found = windows.flatMap { entitiesIn(it, labels(it), settings, tokenizer) }
        return if (windows.size > 1) withoutOverlaps(found) else found
    }

    fun scores(logits: FloatArray): FloatArray = applied(settings.scoring, logits)

    /** Gives a reranker's scores, which have an activation of their own. */
    fun ranking(logits: FloatArray): FloatArray = applied(settings.activation?.lowercase(), logits)

    /** Reads a long context in windows that overlap, and gives the likeliest span of any of them. */
    fun answer(question: String, context: String): Pair<String, List<Encoded>> {
        if (!answersQuestions) throw UnsupportedRelease("This release answers no questions. Use labels() or encode().")
        val (asked, given) = listOf(question, context).map(::tokens)
        if (context.isBlank() || given.isEmpty()) throw RefusedInput("A question needs a context. Give a text.")
        val room = limit - frames[1].size - asked.size
        if (given.size > room && room <= overlap) {
            throw RefusedInput("The question leaves too few of $limit tokens for the context. Shorten it.")
        }
        val parts = windowsOf(given, room)
        val read = parts.map { call(listOf(question, context), frames[1].around(listOf(asked, it)), unpooled = 0) }
        val (_, start, end) = read.map(::bestSpan).maxBy { it.first }
        return context.substring(context.offsetByCodePoints(0, start), context.offsetByCodePoints(0, end)) to read
    }

    override fun close() {
        session.close()
        tokenizer.close()
    }

    private fun tokens(text: String) =
        tokenizer.tokens(text, withPlaces = settings.perToken && settings.output == "logits")

    private fun promptLength(prompt: String): Int {
        val alone = frames[0].around(listOf(tokens(prompt)))
        return alone.size - if (alone.lastOrNull()?.id in settings.specialIds) 1 else 0
    }

    private fun call(texts: List<String>, tokens: List<Token>, unpooled: Int): Encoded {
        val inputs = signature.inputs.keys.associateWith { name ->
            LongArray(tokens.size) { index ->
                when (name) {
                    "input_ids" -> tokens[index].id.toLong()
                    "token_type_ids" -> tokens[index].type.toLong()
                    "pooling_mask" -> if (index < unpooled) 0 else 1
                    else -> 1
                }
            }
        }
        val output = if (settings.output == "hidden") "last_hidden_state" else settings.output
        return Encoded(texts, tokens, session.runRows(inputs).getValue(output))
    }

    private fun label(logits: FloatArray, index: Int): Label {
        val name = settings.labels?.get(index) ?: tokenizer.vocabulary[index].orEmpty()
        return Label(name, settings.scoring?.let { scores(logits)[index] })
    }

    private fun bestSpan(window: Encoded): Triple<Float, Int, Int> {
        val inside = window.tokens.indices.filter { window.tokens[it].text == 1 }
        val logits = window.output.values
        return inside.flatMap { first ->
            (first..minOf(first + LONGEST_ANSWER - 1, inside.last())).map { last ->
                Triple(logits[2 * first] + logits[2 * last + 1], window.tokens[first].start, window.tokens[last].end)
            }
        }.maxBy { it.first }
    }

    private companion object {
        const val LONGEST_ANSWER = 30
    }
}

internal fun FloatArray.best() = indices.maxBy { this[it] }

internal fun applied(function: String?, logits: FloatArray): FloatArray = when (function) {
    "sigmoid" -> FloatArray(logits.size) { (1 + tanh(logits[it] / 2)) / 2 }
    "tanh" -> FloatArray(logits.size) { tanh(logits[it]) }
    "softmax" -> {
        val highest = logits.max()
        val weights = FloatArray(logits.size) { exp(logits[it] - highest) }
        val total = weights.sum()
        FloatArray(logits.size) { weights[it] / total }
    }
    else -> logits
}
