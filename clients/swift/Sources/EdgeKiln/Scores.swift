import Foundation

extension [Float] {
    /// The index of the first of the largest values.
    var best: Int { indices.max { self[$0] < self[$1] } ?? 0 }
}

extension [String: Output] {
    func required(_ name: String) throws -> Output {
        guard let output = self[name] else { throw ReleaseError.damaged("The package has no output '\(name)'") }
        return output
    }
}

func applied(_ function: String?, to logits: [Float]) -> [Float] {
    switch function {
    case "sigmoid": return logits.map { (1 + tanh($0 / 2)) / 2 }
    case "tanh": return logits.map { tanh($0) }
    case "softmax":
        let highest = logits.max() ?? 0
        let weights = logits.map { exp($0 - highest) }
        let total = weights.reduce(0, +)
        return weights.map { $0 / total }
    default: return logits
    }
}
