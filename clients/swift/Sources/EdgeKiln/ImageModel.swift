import Foundation

enum Resize: Decodable {
    case shorterSide(Int)
    case exactly(height: Int, width: Int)

    init(from decoder: Decoder) throws {
        let given = try decoder.singleValueContainer()
        if let sides = try? given.decode([Int].self), sides.count == 2 {
            self = .exactly(height: sides[0], width: sides[1])
        } else {
            self = .shorterSide(try given.decode(Int.self))
        }
    }
}

struct ImageSettings: Decodable {
    let host: String
    let resize: Resize
    let resample: Int
    let size: [Int]
    let roundsCrop: Bool
    let output: String
    let labels: [String]?
    let isRegression: Bool?
    let longest: Int?
    // The rest is a detector's.
    let oneLabelEach: Bool?
    let most: Int?
    let mostPerLabel: Int?
    let nmsOverlap: Float?
    let lowestScore: Float?
}

/// Prepares pictures as edgekiln's Python host does, and runs a graph on them.
struct ImageModel {
    let settings: ImageSettings
    private let types: [String: TensorType]
    private let runner: Runner

    var scoresName: String { settings.isRegression == true ? "logits" : "probabilities" }

    init(_ folder: URL, _ graph: Graph, _ runner: Runner) throws {
        (settings, types, self.runner) = (try graph.settings(in: folder), graph.functions["L1"]?.inputs ?? [:], runner)
    }

    /// Gives the planes of red, green and blue, from 0 to 255.
    func pixels(_ picture: Picture) throws -> [Float] {
        let (height, width) = resizedSize(picture)
        if !(1...mostPixels).contains(width * height) {
            throw ReleaseError.refusedInput("The picture is too narrow to resize. Crop it.")
        }
        guard let filter = Filter(rawValue: settings.resample) else {
            let shape = [picture.height, picture.width]
            return (0..<3).flatMap {
                stretched(picture.channel($0).map(Float.init), shape, height: height, width: width)
            }
        }
        let (rows, columns) = (kept(height, settings.size[0]), kept(width, settings.size[1]))
        return picture.resized(height: height, width: width, filter: filter, rows: rows, columns: columns)
    }

    func run(_ picture: Picture) throws -> [String: Output] {
        let (height, width) = resizedSize(picture)
        let inputs = try types.map { name, type in
            (name, Tensor(name == "extent" ? [Float(height), Float(width)] : try pixels(picture), as: type))
        }
        return try runner.run("L1", Dictionary(uniqueKeysWithValues: inputs))
    }

    private func resizedSize(_ picture: Picture) -> (height: Int, width: Int) {
        switch settings.resize {
        case .exactly(let height, let width): return (height, width)
        case .shorterSide(let side):
            let (short, long) = (Double(min(picture.width, picture.height)), Double(max(picture.width, picture.height)))
            let longest = settings.longest.map(Double.init) ?? .infinity
            let exact = long / short * Double(side) > longest ? longest * short / long : Double(side)
            let shorter = Int(exact.rounded(.toNearestOrEven))
            let isKept = settings.longest != nil && shorter == Int(short)
            let longer = isKept ? min(Int(long), settings.size[0]) : Int(exact * long / short)
            return picture.width <= picture.height ? (longer, shorter) : (shorter, longer)
        }
    }

    /// Gives the part of an axis that the graph takes: its centre, or on a canvas its start.
    private func kept(_ whole: Int, _ count: Int) -> Range<Int> {
        let margin = settings.longest == nil ? Double(whole - count) / 2 : 0
        let start = Int(margin.rounded(settings.roundsCrop ? .toNearestOrEven : .down))
        return start..<start + count
    }
}
