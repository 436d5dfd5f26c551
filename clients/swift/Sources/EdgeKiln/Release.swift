import Foundation

/// An edgekiln release for Core ML: a text encoder with any head, or a model of pictures.
///
/// Open it once, and call it from any number of threads. Each method gives what the Python host's of that name gives.
public final class Release: @unchecked Sendable {
    private let folder: URL
    private let name: String
    private let graph: Graph
    private let platform: Platform
    private var text: TextModel?
    private var image: ImageModel?
    private var towers: ImageTextModel?

    /// The names of the model's labels, in the order of its scores.
    public var labelNames: [String] { text?.settings.labels ?? image?.settings.labels ?? [] }

    package init(_ folder: URL, graph named: String?, platform: Platform) throws {
        let manifest: Manifest = try read(folder.appendingPathComponent("manifest.json"), newest: 2)
        try manifest.checkFiles(in: folder, with: platform)
        if manifest.target != "coreml" {
            throw ReleaseError.unsupported("\(folder.path) is for \(manifest.target). Build one with `target: coreml`.")
        }
        let names = Set(manifest.graphs.keys).subtracting(manifest.graphs.values.compactMap(\.encoder)).sorted()
        guard let name = named ?? (names.count == 1 ? names[0] : nil), let graph = manifest.graphs[name] else {
            throw ReleaseError.unsupported("\(folder.path) holds the graphs \(names). Name one of them.")
        }
        (self.folder, self.name, self.graph, self.platform) = (folder, name, graph, platform)
        let settings: HostFile = try graph.settings(in: folder)
        func runner(_ graph: Graph) throws -> Runner {
            try platform.runner(for: graph, in: folder, contentId: manifest.contentId(of: graph))
        }
        switch settings.ownClass ?? settings.host {
        case "text-encoder", "sentence-embedding", "question-answering":
            text = try TextModel(folder, graph, runner(graph), platform)
        case "image", "detector", "segmenter": image = try ImageModel(folder, graph, runner(graph))
        case "image-text":
            let tower = try Self.required(manifest.graphs[graph.encoder ?? ""])
            let vision = try ImageModel(folder, tower, runner(tower))
            towers = try ImageTextModel(folder, graph, runner(graph), platform, vision: vision)
        default: throw ReleaseError.unsupported("This library has no host for '\(settings.host)'. See the README.md.")
        }
    }

    /// Gives a text's embedding or logits. A model without such a head gives each token's row, one after another.
    public func encode(_ text: String, pair: String? = nil, promptName: String? = nil) throws -> [Float] {
        try textModel().encode(text, pair: pair, promptName: promptName).output.values
    }

    public func encodeQuery(_ text: String) throws -> [Float] { try encode(text, behind: ["query"]) }

    public func encodeDocument(_ text: String) throws -> [Float] {
        try encode(text, behind: ["document", "passage", "corpus"])
    }

    /// Gives the best label, or that of each token. Where labels do not exclude each other, it lists them all.
    public func labels(_ text: String, pair: String? = nil) throws -> [Label] {
        try textModel().labels(textModel().encode(text, pair: pair, promptName: nil))
    }

    /// Gives a tagger's entities in a text of any length, each with its place.
    public func entities(_ text: String) throws -> [Label] { try textModel().entities(textModel().tagged(text)) }

    /// Gives a reranker's score for each document.
    public func score(_ query: String, _ documents: [String]) throws -> [Float] {
        let model = try textModel()
        if model.settings.perToken || labelNames.count != 1 {
            throw ReleaseError.unsupported(
                "This release gives no single score for two texts. Use labels() or encode().")
        }
        return try documents.map { model.ranking(try encode(query, pair: $0))[0] }
    }

    /// Gives the part of the context that answers the question.
    public func answer(_ question: String, _ context: String) throws -> String {
        try textModel().answer(question, context).text
    }

    /// Gives a probability for each of `labelNames`, or a regression's values.
    public func classify(_ picture: Picture) throws -> [Float] {
        let model = try imageModel()
        if labelNames.isEmpty { throw ReleaseError.unsupported("This release has no labels. Use encode().") }
        return try model.run(picture).required(model.scoresName).values
    }

    public func classify(_ file: URL) throws -> [Float] { try classify(platform.picture(file)) }

    /// Gives a picture's embedding or hidden states. A classifier gives its logits.
    public func encode(_ picture: Picture) throws -> [Float] {
        let model = try imageModel()
        return try model.run(picture).required(model.settings.output).values
    }

    public func encode(_ file: URL) throws -> [Float] { try encode(platform.picture(file)) }

    /// Gives the objects whose score is above the `threshold`, the best first.
    public func detect(_ picture: Picture, threshold: Float = 0.5) throws -> [Detection] {
        let model = try imageModel("detector")
        return try model.detections(model.run(picture), in: picture, threshold: threshold)
    }

    public func detect(_ file: URL, threshold: Float = 0.5) throws -> [Detection] {
        try detect(platform.picture(file), threshold: threshold)
    }

    /// Gives each pixel's label.
    public func segment(_ picture: Picture) throws -> Mask {
        let model = try imageModel("segmenter")
        return try model.mask(model.run(picture), of: picture)
    }

    public func segment(_ file: URL) throws -> Mask { try segment(platform.picture(file)) }

    /// Gives a unit vector, whose dot product with that of a text says how well the two match.
    public func encodeImage(_ picture: Picture) throws -> [Float] { try Self.required(towers).encodeImage(picture) }

    public func encodeImage(_ file: URL) throws -> [Float] { try encodeImage(platform.picture(file)) }

    /// Gives a unit vector. A text that is too long is cut.
    public func encodeText(_ text: String) throws -> [Float] { try Self.required(towers).encodeText(text) }

    /// Gives a probability for each of the `labels`, which are put into the `template`.
    public func classify(_ picture: Picture, _ labels: [String], template: String = labelTemplate) throws -> [Float] {
        let model = try Self.required(towers)
        return applied(
            model.settings.scoring, to: try model.logits(model.encodeImage(picture), labels, template: template))
    }

    public func classify(_ file: URL, _ labels: [String], template: String = labelTemplate) throws -> [Float] {
        try classify(platform.picture(file), labels, template: template)
    }

    /// Replays the release's test vectors on this device, and gives their number.
    @discardableResult
    public func selfTest() throws -> Int {
        let file = folder.appendingPathComponent("vectors.json")
        let all: Vectors? = FileManager.default.fileExists(atPath: file.path) ? try read(file, newest: 1) : nil
        guard let expected = all?.graphs[name], !expected.vectors.isEmpty else {
            throw ReleaseError.unsupported("\(folder.path) has no test vectors. Build it again with today's edgekiln.")
        }
        var failures = try expected.vectors.compactMap { vector in
            try problem(with: vector).map { "\(vector.name): \($0)" }
        }
        if labelNames != expected.labels ?? [] { failures.append("the labels are not those that passed the gate") }
        if !failures.isEmpty { throw ReleaseError.selfTestFailed(failures) }
        return expected.vectors.count
    }

    private func problem(with vector: Vector) throws -> String? {
        do {
            let picture = try vector.input.file.map { try platform.picture(inside(folder, "\(graph.golden)/\($0)")) }
            let found = try towers?.observe(vector.input, picture) ?? text?.observe(vector.input)
            return vector.difference(to: try found ?? Self.required(image).observe(Self.required(picture)))
        } catch ReleaseError.refusedInput(let message) {
            return vector.isRefused == true ? nil : message
        }
    }

    private func encode(_ text: String, behind prompts: [String]) throws -> [Float] {
        let known = try textModel().settings.prompts ?? [:]
        return try encode(text, promptName: prompts.first { known[$0] != nil })
    }

    private func textModel() throws -> TextModel { try Self.required(text) }

    private func imageModel(_ host: String = "image") throws -> ImageModel {
        try Self.required(image?.settings.host == host ? image : nil)
    }

    private static func required<Model>(_ model: Model?) throws -> Model {
        guard let model else {
            throw ReleaseError.unsupported("This release has no such method. Its README.md shows the one to call.")
        }
        return model
    }
}
