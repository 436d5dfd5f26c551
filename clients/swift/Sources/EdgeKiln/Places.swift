/// Finds where each token lies in a text, which swift-transformers does not say.
///
/// A token ends where the start of its word, tokenized alone, first gives the word's tokens up to that one.
func placed(_ ids: [Int], in text: String, by tokenizer: Tokenizing) -> [Token] {
    let scalars = Array(text.unicodeScalars)
    func tokenized(_ part: Range<Int>) -> [Int] { tokenizer.ids(String(String.UnicodeScalarView(scalars[part]))) }
    func isSpace(_ at: Int) -> Bool { scalars[at].properties.isWhitespace }

    let starts = scalars.indices.filter { $0 == 0 || (isSpace($0) && !isSpace($0 - 1)) }
    var words = zip(starts, starts.dropFirst() + [scalars.count]).map { (place: $0..<$1, ids: tokenized($0..<$1)) }
    if words.flatMap(\.ids) != ids { words = [(scalars.indices, ids)] }  // Some tokens span words.

    return words.flatMap { word in
        var tokens: [Token] = []
        var start = word.place.lowerBound
        for last in word.place {
            let found = last + 1 == word.place.upperBound ? word.ids : tokenized(word.place.lowerBound..<last + 1)
            guard word.ids.starts(with: found), found.count >= tokens.count else { continue }
            if found.count > tokens.count {
                let first = (start...last).first { !isSpace($0) } ?? last + 1
                tokens += found[tokens.count...].map { Token(id: $0, place: first..<last + 1) }
            } else if let unknown = tokens.last, unknown.id == tokenizer.unknownId, !isSpace(last) {
                tokens[tokens.count - 1].place = unknown.place.lowerBound..<last + 1
            }
            start = last + 1
        }
        return tokens
    }
}

extension String {
    func range(ofCodePoints place: Range<Int>) -> Range<Index> {
        let first = unicodeScalars.index(startIndex, offsetBy: place.lowerBound)
        return first..<unicodeScalars.index(first, offsetBy: place.count)
    }

    subscript(codePoints place: Range<Int>) -> String { String(unicodeScalars[range(ofCodePoints: place)]) }
}
