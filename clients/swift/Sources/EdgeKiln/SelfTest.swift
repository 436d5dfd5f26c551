import Foundation

struct Vectors: Decodable {
    let graphs: [String: GraphVectors]
}

struct GraphVectors: Decodable {
    let labels: [String]?
    let vectors: [Vector]
}

struct Vector: Decodable {
    struct Input: Decodable {
        let text: String?
        let pair: String?
        let promptName: String?
        let file: String?
        let options: [String]?
    }

    /// Holds every `stride`th of `count` values. Another device's may be `within` that distance of them.
    struct Values: Decodable {
        let count: Int
        let stride: Int
        let data: [Double]
        let within: Double
    }

    let name: String
    let input: Input
    let isRefused: Bool?
    let ids: [Int]?
    let typeIds: [Int]?
    let spans: [[Int]]?
    let arrays: [String: Values]?
    let answer: [String]?
    let ties: [String: [String]]?
    let entities: [String]?

    /// Says how a result differs, if it does.
    func difference(to found: Observed) -> String? {
        if isRefused == true { return "it is answered, but should be refused" }
        if found.tokens.map(\.id) != ids ?? [] { return "its token ids differ" }
        if let typeIds, found.tokens.map(\.type) != typeIds { return "its token types differ" }
        // The places are worked out here, and may count a space or a piece of a character otherwise.
        for (token, span) in zip(found.tokens.filter { $0.text != nil }, spans ?? [])
        where token.place.lowerBound > span[1] + 1 || token.place.upperBound < span[0] - 1 {
            return "its tokens lie elsewhere in the text"
        }
        for (name, values) in (arrays ?? [:]).sorted(by: { $0.key < $1.key }) {
            guard let given = found.arrays[name], given.count == values.count else {
                return "its \(name) has another size"
            }
            let squares = values.data.enumerated().map { pow(Double(given[$0 * values.stride]) - $1, 2) }
            let distance = squares.reduce(0, +).squareRoot()
            if !(distance <= values.within) { return "its \(name) is off by \(distance), beyond \(values.within)" }
        }
        if let entities, found.entities != entities { return "its entities differ" }
        if found.answer.count != (answer ?? []).count { return "its answer has another length" }
        for (place, (given, expected)) in zip(found.answer, answer ?? []).enumerated() {
            let allowed = ties?[String(place)] ?? [expected]
            if !allowed.isEmpty && !allowed.contains(given) { return "it answers '\(given)', and not '\(expected)'" }
        }
        return nil
    }
}
