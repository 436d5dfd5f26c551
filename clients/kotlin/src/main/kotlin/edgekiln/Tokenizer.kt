package edgekiln

import ai.djl.huggingface.tokenizers.jni.LibUtils
import ai.djl.huggingface.tokenizers.jni.TokenizersLibrary
import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.boolean
import kotlinx.serialization.json.int
import kotlinx.serialization.json.jsonArray
import kotlinx.serialization.json.jsonObject
import kotlinx.serialization.json.jsonPrimitive
import java.io.File

private const val MAX_CHARACTERS = 1_000_000

/** [start] and [end] count code points. [text] is 0 or 1 for a token of that text, and null for one of the frame. */
internal data class Token(val id: Int, val start: Int = 0, val end: Int = 0, val text: Int? = null, val type: Int = 0)

/**
 * Hugging Face's own tokenizer, through DJL's binding.
 * It calls the native functions itself, as DJL's HuggingFaceTokenizer class reports its use over the network.
 */
internal class Tokenizer(private val file: File, splitsSpecialTokens: Boolean) : AutoCloseable {
    private val handle = try {
        // With a GPU at hand, DJL would download another build of the library.
        if (System.getProperty("RUST_FLAVOR") == null) System.setProperty("RUST_FLAVOR", "cpu")
        LibUtils.checkStatus()
        native.createTokenizerFromString(if (splitsSpecialTokens) withoutSpecialTokens() else file.readText())
    } catch (error: LinkageError) {
        throw UnsupportedRelease("The tokenizer's library is missing. Add ai.djl.android:tokenizer-native.", error)
    } catch (error: RuntimeException) {
        throw UnsupportedRelease("$file does not load (${error.message}). Tokenize in the app.", error)
    }

    /** Each token by its id. Only masked words and entities need them. */
    val vocabulary: Map<Int, String> by lazy {
        val content = parsed()
        val own = when (val given = content.getValue("model").jsonObject.getValue("vocab")) {
            is JsonArray -> given.withIndex().associate { it.index to it.value.jsonArray[0].jsonPrimitive.content }
            else -> given.jsonObject.entries.associate { it.value.jsonPrimitive.int to it.key }
        }
        own + addedTokens(content).associate { it.getValue("id").jsonPrimitive.int to it.text("content") }
    }

    /** Adds no special tokens. */
    fun tokens(text: String, withPlaces: Boolean): List<Token> {
        if (text.length > 2 * MAX_CHARACTERS || text.codePointCount(0, text.length) > MAX_CHARACTERS) {
            throw RefusedInput("The text has over $MAX_CHARACTERS characters. Split it.")
        }
        // The native library would end the process on one.
        if (!Charsets.UTF_8.newEncoder().canEncode(text)) {
            throw RefusedInput("The text holds half of a surrogate pair. Cut texts between whole characters.")
        }
        val encoding = native.encode(handle, text, false)
        try {
            val places = if (withPlaces) native.getTokenCharSpans(encoding) else null
            return native.getTokenIds(encoding).mapIndexed { index, id ->
                Token(id.toInt(), places?.get(index)?.start ?: 0, places?.get(index)?.end ?: 0)
            }
        } finally {
            native.deleteEncoding(encoding)
        }
    }

    override fun close() = native.deleteTokenizer(handle)

    /** The binding has no switch for this. A token that it does not know as added is split like any other text. */
    private fun withoutSpecialTokens(): String {
        val content = parsed()
        val kept = addedTokens(content).filterNot { it.getValue("special").jsonPrimitive.boolean }
        return JsonObject(content + ("added_tokens" to JsonArray(kept))).toString()
    }

    private fun parsed() = json.parseToJsonElement(file.readText()).jsonObject

    private fun addedTokens(content: JsonObject) = content.getValue("added_tokens").jsonArray.map { it.jsonObject }

    private fun JsonObject.text(key: String) = getValue(key).jsonPrimitive.content
}

private val native get() = TokenizersLibrary.LIB
