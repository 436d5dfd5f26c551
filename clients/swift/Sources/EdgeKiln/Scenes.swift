// Reads a detector's and a segmenter's outputs, as edgekiln's Python hosts do.

/// The `box` is x0, y0, x1 and y1, in the upright picture's pixels.
public struct Detection: Sendable {
    public let label: String
    public let score: Float
    public let box: [Float]
}

/// `labels` has each pixel's index in the release's label names, row by row.
public struct Mask: Sendable {
    public let width: Int
    public let height: Int
    public let labels: [Int]
}

private typealias Candidate = (label: Int, score: Float, box: [Float])

extension ImageModel {
    func detections(_ outputs: [String: Output], in picture: Picture, threshold: Float) throws -> [Detection] {
        if !(0...1).contains(threshold) {
            throw ReleaseError.refusedInput("The threshold is \(threshold). Give one from 0 to 1.")
        }
        let (boxes, scores) = (try outputs.required("boxes"), try outputs.required("scores"))
        let lowest = max(threshold, settings.lowestScore ?? 0)
        let found = (0..<boxes.values.count / 4).flatMap { index -> [Candidate] in
            let row = scores.row(index)
            let labels = settings.oneLabelEach == true ? [row.best] : Array(row.indices)
            return labels.filter { row[$0] > lowest }.map { ($0, row[$0], boxes.row(index)) }
        }
        return unsuppressed(found.sorted { $0.score > $1.score }).prefix(settings.most ?? .max).map {
            Detection(label: settings.labels?[$0.label] ?? "", score: $0.score, box: picture.inPixels($0.box))
        }
    }

    /// Goes plane by plane, as all of them at a photograph's size would take gigabytes.
    func mask(_ outputs: [String: Output], of picture: Picture) throws -> Mask {
        let logits = try outputs.required("logits")
        let (shape, area) = (Array(logits.shape.suffix(2)), logits.values.count / logits.shape[1])
        var labels = [Int](repeating: 0, count: picture.width * picture.height)
        var best = [Float](repeating: -.infinity, count: labels.count)
        for label in 0..<logits.shape[1] {
            let given = Array(logits.values[(label * area)...].prefix(area))
            let plane = stretched(given, shape, height: picture.height, width: picture.width)
            for at in plane.indices where plane[at] > best[at] { (best[at], labels[at]) = (plane[at], label) }
        }
        return Mask(width: picture.width, height: picture.height, labels: labels)
    }

    private func unsuppressed(_ candidates: [Candidate]) -> [Candidate] {
        guard let limit = settings.nmsOverlap else { return candidates }
        var seen: [Int: Int] = [:]
        return candidates.reduce(into: []) { kept, each in
            seen[each.label, default: 0] += 1
            if seen[each.label, default: 0] > settings.mostPerLabel ?? .max { return }
            if kept.allSatisfy({ $0.label != each.label || overlap($0.box, each.box) <= limit }) { kept.append(each) }
        }
    }
}

extension Picture {
    func inPixels(_ box: [Float]) -> [Float] { box.enumerated().map { $1 * Float($0 % 2 == 0 ? width : height) } }
}

private func overlap(_ one: [Float], _ other: [Float]) -> Float {
    func area(_ box: [Float]) -> Float { (box[2] - box[0]) * (box[3] - box[1]) }
    func side(_ axis: Int) -> Float { max(min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis]), 0) }
    let shared = side(0) * side(1)
    return shared / max(area(one) + area(other) - shared, 1e-30)
}
