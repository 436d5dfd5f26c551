/// `place` counts code points. `text` is 0 or 1 for a token of that text, and nil for one of the frame.
struct Token {
    let id: Int
    var place = 0..<0
    var text: Int?
    var type = 0
}

/// Puts a model's special tokens around one text or two. Each piece is an id and a type; -1 and -2 are the texts.
struct Frame {
    let pieces: [[Int]]

    var size: Int { pieces.filter { $0[0] >= 0 }.count }

    func around(_ texts: [[Token]]) -> [Token] {
        pieces.flatMap { piece in
            let (id, type) = (piece[0], piece[1])
            if id >= 0 { return [Token(id: id, type: type)] }
            return texts[-id - 1].map { Token(id: $0.id, place: $0.place, text: -id - 1, type: type) }
        }
    }
}

/// Cuts texts to `room` tokens in all. Of two, the longer gives way first, and at worst each keeps half.
func cut(_ texts: [[Token]], to room: Int, fromTheLeft: Bool) -> [[Token]] {
    let shorter = texts.count == 1 ? 0 : min(texts[0].count, texts[1].count, room / 2)
    let longest = texts.count == 1 || texts[0].count > texts[1].count ? 0 : 1
    return texts.enumerated().map { index, tokens in
        let count = index == longest ? room - shorter : shorter
        return Array(fromTheLeft ? tokens.suffix(count) : tokens.prefix(count))
    }
}

/// Splits a long text into windows of `size`, of which each repeats the last `overlap` tokens of the one before.
func windows(_ tokens: [Token], size: Int, overlap: Int) -> [[Token]] {
    stride(from: 0, to: max(tokens.count - overlap, 1), by: size - overlap).map { Array(tokens[$0...].prefix(size)) }
}
