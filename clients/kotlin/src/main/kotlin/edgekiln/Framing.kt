package edgekiln

/** Puts a model's special tokens around one text or two. Each piece is an id and a type; -1 and -2 are the texts. */
internal class Frame(private val pieces: List<List<Int>>) {
    val size = pieces.count { (id) -> id >= 0 }

    fun around(texts: List<List<Token>>): List<Token> = pieces.flatMap { (id, type) ->
        if (id >= 0) listOf(Token(id, type = type)) else texts[-id - 1].map { it.copy(text = -id - 1, type = type) }
    }
}

/** Cuts texts to [room] tokens in all. Of two, the longer gives way first, and at worst each keeps half. */
internal fun cut(texts: List<List<Token>>, room: Int, fromTheLeft: Boolean): List<List<Token>> {
    val shorter = if (texts.size == 1) 0 else minOf(texts.minOf { it.size }, room / 2)
    val longest = if (texts.size == 1 || texts[0].size > texts[1].size) 0 else 1
    return texts.mapIndexed { index, tokens ->
        val count = if (index == longest) room - shorter else shorter
        if (fromTheLeft) tokens.takeLast(count) else tokens.take(count)
    }
}

/** Splits a long context into windows of [size], of which each repeats the last [overlap] tokens of the one before. */
internal fun windows(tokens: List<Token>, size: Int, overlap: Int): List<List<Token>> =
    (0 until maxOf(tokens.size - overlap, 1) step size - overlap).map {
        tokens.subList(it, minOf(it + size, tokens.size))
    }
