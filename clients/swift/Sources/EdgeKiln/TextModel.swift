import Foundation

/// A label with its score. For a token, `range` says where its `text` lies.
public struct Label: Sendable {
    public let label: String
    public let score: Float?
    public var text: String?
    public var range: Range<String.Index>?
}

struct TextSettings: Decodable {
    let host: String
    let output: String
    let perToken: Bool
    let padId: Int
    let truncationSide: String
    let frames: [[[Int]]]?
    let labels: [String]?
    let maxTokens: Int?
    let pairs: Bool?
    let activation: String?
    let scoring: String?
    let splitsSpecialTokens: Bool?
    let unplacedId: Int?
    let prompts: [String: String]?
    let defaultPromptName: String?
    let specialIds: [Int]?
    let unknownId: Int?
    let marksPieces: Bool?
}

/// Holds one call: the `texts` as they were tokenized, their `tokens`, and what the model gave.
struct Encoded {
    let texts: [String]
    let tokens: [Token]
    let output: Output
}

private let mostCharacters = 1_000_000
private let longestAnswer = 30
private let padding: Float = -10_000

/// Does for a text encoder what edgekiln's Python host does.
struct TextModel {
    let settings: TextSettings
    let limit: Int
    let frames: [Frame]
    private let graph: Graph
    private let buckets: [Int]
    private let table: Table?
    let tokenizer: Tokenizing
    private let runner: Runner

    var answersQuestions: Bool { settings.host == "question-answering" }
    var isTagger: Bool { settings.perToken && settings.labels != nil }
    var overlap: Int { min(limit / 4, 128) }

    init(_ folder: URL, _ graph: Graph, _ runner: Runner, _ platform: Platform) throws {
        (self.graph, self.runner) = (graph, runner)
        settings = try graph.settings(in: folder)
        frames = (settings.frames ?? []).map(Frame.init)
        if frames.isEmpty {
            throw ReleaseError.unsupported("\(folder.path) is from before this library. Build it again.")
        }
        buckets = graph.functions.keys.compactMap { Int($0.dropFirst()) }.sorted()
        limit = min(buckets.last ?? 0, settings.maxTokens ?? .max)
        let files = try inside(folder, graph.host)
        let looksUp = graph.functions.values.contains { $0.inputs["x"] != nil }
        table = looksUp ? try Table(files.appendingPathComponent("embeddings.npy")) : nil
        tokenizer = try platform.tokenizer(
            files.appendingPathComponent("tokenizer.json"), splitsSpecialTokens: settings.splitsSpecialTokens ?? false)
    }

    func encode(_ text: String, pair: String?, promptName: String?) throws -> Encoded {
        let second = [pair ?? ""].filter { !$0.isEmpty }
        if !second.isEmpty && settings.pairs != true {
            throw ReleaseError.refusedInput("This release takes one text. Give no pair.")
        }
        let prompt = try prompt(named: promptName ?? settings.defaultPromptName)
        let texts = [prompt + text] + second
        let frame = frames[texts.count - 1]
        var pieces = try texts.map(tokens)
        let count = pieces.reduce(frame.size) { $0 + $1.count }
        let truncates = graph.truncate || (settings.host == "sentence-embedding" && limit == settings.maxTokens)
        if count == 0 || (count > limit && !truncates) || frame.size > limit {
            throw ReleaseError.refusedInput(
                "The input has \(count) tokens, and this release takes 1 to \(limit). Split the text.")
        }
        if count > limit {
            pieces = cut(pieces, to: limit - frame.size, fromTheLeft: settings.truncationSide == "left")
        }
        return try call(texts, frame.around(pieces), unpooled: prompt.isEmpty ? 0 : length(ofPrompt: prompt))
    }

    func labels(_ encoded: Encoded) throws -> [Label] {
        if settings.output != "logits" || answersQuestions {
            throw ReleaseError.unsupported("This release has no head that gives labels. Use encode() or answer().")
        }
        if !settings.perToken {
            let logits = encoded.output.values
            let all = logits.indices.sorted { logits[$0] > logits[$1] }
            return all.prefix(["none", "sigmoid"].contains(settings.scoring) ? all.count : 1).map { label(logits, $0) }
        }
        return encoded.tokens.enumerated().compactMap { index, token in
            guard let text = token.text.map({ encoded.texts[$0] }) else { return nil }
            var found = label(encoded.output.row(index), encoded.output.row(index).best)
            (found.text, found.range) = (text[codePoints: token.place], text.range(ofCodePoints: token.place))
            return found
        }
    }

    func scores(_ logits: [Float]) -> [Float] { applied(settings.scoring, to: logits) }

    /// Gives a reranker's scores, which have an activation of their own.
    func ranking(_ logits: [Float]) -> [Float] { applied(settings.activation?.lowercased(), to: logits) }

    /// Reads a long context in windows that overlap, and gives the likeliest span of any of them.
    func answer(_ question: String, _ context: String) throws -> (text: String, windows: [Encoded]) {
        if !answersQuestions {
            throw ReleaseError.unsupported("This release answers no questions. Use labels() or encode().")
        }
        let (asked, given) = (try tokens(question), try tokens(context))
        if context.allSatisfy(\.isWhitespace) || given.isEmpty {
            throw ReleaseError.refusedInput("A question needs a context. Give a text.")
        }
        let room = limit - frames[1].size - asked.count
        if given.count > room && room <= overlap {
            throw ReleaseError.refusedInput(
                "The question leaves too few of \(limit) tokens for the context. Shorten it.")
        }
        let parts = windowsOf(given, room: room)
        let read = try parts.map { try call([question, context], frames[1].around([asked, $0]), unpooled: 0) }
        let best = read.flatMap(spans).max { $0.score < $1.score }
        return (context[codePoints: best?.place ?? 0..<0], read)
    }

    func tokens(_ text: String) throws -> [Token] {
        if text.unicodeScalars.count > mostCharacters {
            throw ReleaseError.refusedInput("The text has over \(mostCharacters) characters. Split it.")
        }
        let ids = tokenizer.ids(text)
        let needsPlaces = settings.perToken && settings.output == "logits"
        return needsPlaces ? placed(ids, in: text, by: tokenizer) : ids.map { Token(id: $0) }
    }

    /// Pads to the smallest bucket that fits, and drops the padding's rows again.
    func call(_ texts: [String], _ tokens: [Token], unpooled: Int) throws -> Encoded {
        if let token = tokens.first(where: { $0.id == settings.unplacedId }).flatMap({ tokenizer.token($0.id) }) {
            throw ReleaseError.refusedInput("The text holds \(token), which this model takes for padding. Take it out.")
        }
        let length = buckets.first { $0 >= tokens.count } ?? tokens.count
        let ids = tokens.map(\.id) + Array(repeating: settings.padId, count: length - tokens.count)
        func row(padding: Float = 0, _ value: (Int) -> Int) -> [Float] {
            (0..<length).map { $0 < tokens.count ? Float(value($0)) : padding }
        }
        var inputs: [String: Tensor] = [:]
        for (name, type) in graph.functions["L\(length)"]?.inputs ?? [:] {
            let values =
                switch name {
                case "x": try table?.rows(ids, width: type.shape[2]) ?? []
                case "input_ids": ids.map(Float.init)
                case "kmask": row(padding: padding) { _ in 0 }
                case "token_type_ids": row { tokens[$0].type }
                case "pooling_mask": row { $0 < unpooled ? 0 : 1 }
                default: row { _ in 1 }
                }
            inputs[name] = Tensor(values, as: type)
        }
        let output = try runner.run("L\(length)", inputs).required(settings.output)
        let rows = settings.perToken ? tokens.count : 1
        let kept = Output(values: Array(output.values.prefix(rows * output.width)), shape: [rows, output.width])
        return Encoded(texts: texts, tokens: tokens, output: kept)
    }

    private func prompt(named name: String?) throws -> String {
        guard let name else { return "" }
        guard let prompt = settings.prompts?[name] else {
            let known = (settings.prompts ?? [:]).keys.sorted()
            throw ReleaseError.refusedInput("There is no prompt '\(name)'. Use one of \(known).")
        }
        return prompt
    }

    private func length(ofPrompt prompt: String) throws -> Int {
        let alone = frames[0].around([try tokens(prompt)])
        return alone.count - ((settings.specialIds ?? []).contains(alone.last?.id ?? -1) ? 1 : 0)
    }

    private func label(_ logits: [Float], _ index: Int) -> Label {
        let name = settings.labels?[index] ?? tokenizer.token(index) ?? ""
        return Label(label: name, score: settings.scoring == nil ? nil : scores(logits)[index])
    }

    private func spans(_ window: Encoded) -> [(score: Float, place: Range<Int>)] {
        let (tokens, logits) = (window.tokens, window.output.values)
        let inside = tokens.indices.filter { tokens[$0].text == 1 }
        return inside.indices.flatMap { skipped in
            inside[skipped...].prefix(longestAnswer).map { last in
                let first = inside[skipped]
                let place = tokens[first].place.lowerBound..<tokens[last].place.upperBound
                return (logits[2 * first] + logits[2 * last + 1], place)
            }
        }
    }
}

extension TextModel {
    /// Splits tokens as the tokenizer does, which starts from the end if it truncates on the left.
    func windowsOf(_ given: [Token], room: Int) -> [[Token]] {
        let turned = { (tokens: [Token]) in self.settings.truncationSide == "left" ? tokens.reversed() : tokens }
        return given.count <= room ? [given] : windows(turned(given), size: room, overlap: overlap).map(turned)
    }
}
