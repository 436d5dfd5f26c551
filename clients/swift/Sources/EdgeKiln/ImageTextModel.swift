import Foundation

/// The text that a zero-shot label is put into, as in transformers' pipeline.
public let labelTemplate = "This is a photo of {}."
private let remembered = 4096

struct TextTowerSettings: Decodable {
    let length: Int
    let padId: Int
    let frames: [[[Int]]]
    let splitsSpecialTokens: Bool
    let scoring: String
}

/// Does for the two towers of CLIP or SigLIP what edgekiln's Python host does.
final class ImageTextModel {
    let settings: TextTowerSettings
    let vision: ImageModel
    private let types: [String: TensorType]
    private let tokenizer: Tokenizing
    private let runner: Runner
    private let lock = NSLock()
    private var readouts: [String: [Float]] = [:]

    init(_ folder: URL, _ graph: Graph, _ runner: Runner, _ platform: Platform, vision: ImageModel) throws {
        (settings, types) = (try graph.settings(in: folder), graph.functions["L1"]?.inputs ?? [:])
        (self.runner, self.vision) = (runner, vision)
        let file = try inside(folder, "\(graph.host)/tokenizer.json")
        tokenizer = try platform.tokenizer(file, splitsSpecialTokens: settings.splitsSpecialTokens)
    }

    func tokens(_ text: String) -> [Token] {
        let frame = Frame(pieces: settings.frames[0])
        return frame.around([tokenizer.ids(text).prefix(settings.length - frame.size).map { Token(id: $0) }])
    }

    func encodeText(_ text: String) throws -> [Float] { try run(text).required("embedding").values }

    func encodeImage(_ picture: Picture) throws -> [Float] { try vision.run(picture).required("embedding").values }

    /// The `embedding` is a picture's. The same labels are embedded once.
    func logits(_ embedding: [Float], _ labels: [String], template: String) throws -> [Float] {
        if labels.isEmpty || !template.contains("{}") {
            throw ReleaseError.refusedInput("Give a list of labels, and a template with {}.")
        }
        return try labels.map { template.replacingOccurrences(of: "{}", with: $0) }.map { text in
            let readout = try lock.withLock { readouts[text] } ?? run(text).required("readout").values
            lock.withLock {
                if readouts.count > remembered { readouts = [:] }
                readouts[text] = readout
            }
            return zip(readout, embedding + [1]).map(*).reduce(0, +)
        }
    }

    private func run(_ text: String) throws -> [String: Output] {
        let ids = tokens(text).map(\.id)
        let inputs = types.map { name, type in
            let padding = [Int](repeating: name == "input_ids" ? settings.padId : 0, count: settings.length - ids.count)
            return (
                name, Tensor(((name == "input_ids" ? ids : ids.map { _ in 1 }) + padding).map(Float.init), as: type)
            )
        }
        return try runner.run("L1", Dictionary(uniqueKeysWithValues: inputs))
    }
}
