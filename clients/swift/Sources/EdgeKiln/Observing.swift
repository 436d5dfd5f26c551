// Takes a test vector's input to its answer, as the `observe` of each of edgekiln's Python hosts does.

import Foundation

private let grid = 6  // A vector has the labels of so many of a mask's rows and columns.

/// Holds all that a model makes of one vector's input.
struct Observed {
    var arrays: [String: [Float]]
    var tokens: [Token] = []
    var answer: [String] = []
    var entities: [String] = []
}

extension ImageModel {
    func observe(_ picture: Picture) throws -> Observed {
        let (outputs, labels) = (try run(picture), settings.labels ?? [])
        var found = Observed(arrays: outputs.mapValues(\.values))
        found.arrays["pixels"] = try pixels(picture)
        switch settings.host {
        case "detector":
            let (boxes, scores) = (try outputs.required("boxes"), try outputs.required("scores"))
            let best = (0..<boxes.values.count / 4).map { scores.row($0).max() ?? 0 }
            let total = max(best.reduce(0, +), 1e-30)
            let sums = best.indices.reduce([Float](repeating: 0, count: 4)) { sums, index in
                zip(sums, boxes.row(index)).map { $0 + best[index] * $1 }
            }
            found.arrays["best_scores"] = best.sorted(by: >)
            found.arrays["mean_box"] = picture.inPixels(sums.map { $0 / total })
            let names = try detections(outputs, in: picture, threshold: 0.5).map(\.label)
            found.answer = [names.sorted().joined(separator: "|")]
        case "segmenter":
            let mask = try mask(outputs, of: picture)
            func places(_ size: Int) -> [Int] { (0..<grid).map { (2 * $0 + 1) * size / (2 * grid) } }
            found.answer = places(mask.height).flatMap { row in
                places(mask.width).map { labels[mask.labels[row * mask.width + $0]] }
            }
        default: found.answer = labels.isEmpty ? [] : [labels[try outputs.required(scoresName).values.best]]
        }
        return found
    }
}

extension ImageTextModel {
    func observe(_ input: Vector.Input, _ picture: Picture?) throws -> Observed {
        guard let picture else {
            return Observed(arrays: ["embedding": try encodeText(input.text ?? "")], tokens: tokens(input.text ?? ""))
        }
        let embedding = try encodeImage(picture)
        var found = Observed(arrays: ["embedding": embedding, "pixels": try vision.pixels(picture)])
        guard let options = input.options else { return found }
        let logits = try logits(embedding, options, template: labelTemplate)
        found.arrays.merge(["logits": logits, "scores": applied(settings.scoring, to: logits)]) { $1 }
        found.answer = [options[logits.best]]
        return found
    }
}

extension TextModel {
    func observe(_ input: Vector.Input) throws -> Observed {
        if answersQuestions {
            let (text, windows) = try answer(input.text ?? "", input.pair ?? "")
            return Observed(
                arrays: ["output": windows.flatMap(\.output.values)], tokens: windows.flatMap(\.tokens),
                answer: [text.trimmingCharacters(in: .whitespacesAndNewlines)])
        }
        let encoded = try encode(input.text ?? "", pair: input.pair, promptName: input.promptName)
        let output = encoded.output.values
        var found = Observed(arrays: ["output": output], tokens: encoded.tokens)
        guard settings.output == "logits" else { return found }
        found.answer = try labels(encoded).prefix(settings.perToken ? .max : 1).map(\.label)
        if isTagger && encoded.texts.count == 1 { found.entities = try entities([encoded]).map(\.label) }
        if !settings.perToken { found.arrays.merge(["scores": scores(output), "ranking": ranking(output)]) { $1 } }
        return found
    }
}
