package edgekiln

/** Groups one window's [labels] as transformers' pipeline does: a word has its first token's, and B- starts an entity. */
internal fun entitiesIn(
    window: Encoded,
    labels: List<Label>,
    settings: TextSettings,
    tokenizer: Tokenizer,
): List<Label> {
    val text = window.texts[0]
    val words = mutableListOf<Label>()
    for ((token, label) in window.tokens.filter { it.text != null }.zip(labels)) {
        val goesOn = if (settings.marksPieces) {
            tokenizer.vocabulary.getValue(token.id).let { it.codePointCount(0, it.length) } != token.end - token.start
        } else {
            label.start!! > 0 && text[label.start - 1] != ' ' && text.getOrNull(label.start) != ' '
        }
        val isPiece = words.isNotEmpty() && goesOn && token.id != settings.unknownId
        if (isPiece) words[words.lastIndex] = words.last().copy(end = label.end) else words += label
    }
    val groups = mutableListOf<MutableList<Label>>()
    for (word in words) {
        val goesOn = !word.label.startsWith("B-") && groups.lastOrNull()?.last()?.type == word.type
        if (goesOn) groups.last() += word else groups += mutableListOf(word)
    }
    return groups.map { group ->
        val (start, end) = group.first().start!! to group.last().end!!
        val score = group.map { it.score ?: 1f }.average().toFloat()
        Label(group.first().label.substringAfter('-'), score, text.substring(start, end), start, end)
    }.filter { it.label != "O" }
}

/** Where two windows have found entities in one place, the longer is kept, and of equal ones the surer. */
internal fun withoutOverlaps(entities: List<Label>): List<Label> = buildList {
    val better = compareBy<Label>({ it.text?.run { codePointCount(0, length) } }, { it.score })
    for (entity in entities.sortedBy { it.start }) {
        val isApart = isEmpty() || entity.start!! >= this[lastIndex].end!!
        if (isApart) add(entity) else set(lastIndex, maxOf(this[lastIndex], entity, better))
    }
}

private val Label.type get() = if (label.take(2) in listOf("B-", "I-")) label.drop(2) else label
