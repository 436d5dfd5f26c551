/// A word or an entity, with its place in code points.
private struct Span {
    let label: String
    let score: Float
    var place: Range<Int>

    var type: Substring { label.hasPrefix("B-") || label.hasPrefix("I-") ? label.dropFirst(2) : label[...] }
}

extension TextModel {
    /// Reads a text of any length in windows that overlap, and gives what each has.
    func tagged(_ text: String) throws -> [Encoded] {
        if !isTagger { throw ReleaseError.unsupported("This release tags no tokens. Use labels() or encode().") }
        let (given, room) = (try tokens(text), limit - frames[0].size)
        let parts = windowsOf(given, room: room)
        return try parts.map { frames[0].around([$0]) }.filter { !$0.isEmpty }.map { try call([text], $0, unpooled: 0) }
    }

    /// Groups labels as transformers' pipeline does: a word has its first token's, and B- starts an entity.
    func entities(_ windows: [Encoded]) throws -> [Label] {
        let found = try windows.flatMap { grouped(try words($0)) }
        return (windows.count > 1 ? withoutOverlaps(found) : found).map {
            let text = windows[0].texts[0]
            return Label(
                label: $0.label, score: $0.score, text: text[codePoints: $0.place],
                range: text.range(ofCodePoints: $0.place))
        }
    }

    private func words(_ window: Encoded) throws -> [Span] {
        let scalars = Array(window.texts[0].unicodeScalars)
        var words: [Span] = []
        for (token, label) in zip(window.tokens.filter { $0.text != nil }, try labels(window)) {
            let start = token.place.lowerBound
            let goesOn =
                settings.marksPieces == true
                ? tokenizer.token(token.id)?.unicodeScalars.count != token.place.count
                : start > 0 && !scalars[(start - 1)...].prefix(2).contains(" ")
            if let last = words.last, goesOn, token.id != settings.unknownId {
                words[words.count - 1].place = last.place.lowerBound..<token.place.upperBound
            } else {
                words.append(Span(label: label.label, score: label.score ?? 1, place: token.place))
            }
        }
        return words
    }
}

private func grouped(_ words: [Span]) -> [Span] {
    var groups: [[Span]] = []
    for word in words {
        if !word.label.hasPrefix("B-") && groups.last?.last?.type == word.type {
            groups[groups.count - 1].append(word)
        } else {
            groups.append([word])
        }
    }
    return groups.map { group in
        let (first, last) = (group[0], group[group.count - 1])
        let name = first.label.firstIndex(of: "-").map { first.label[$0...].dropFirst() } ?? first.label[...]
        let score = group.map(\.score).reduce(0, +) / Float(group.count)
        return Span(label: String(name), score: score, place: first.place.lowerBound..<last.place.upperBound)
    }.filter { $0.label != "O" }
}

/// Where two windows have found entities in one place, the longer is kept, and of equal ones the surer.
private func withoutOverlaps(_ entities: [Span]) -> [Span] {
    entities.sorted { $0.place.lowerBound < $1.place.lowerBound }.reduce(into: []) { kept, entity in
        guard let last = kept.last, entity.place.lowerBound < last.place.upperBound else { return kept.append(entity) }
        if (entity.place.count, entity.score) > (last.place.count, last.score) { kept[kept.count - 1] = entity }
    }
}
