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
    let resize: Resize
    let resample: Filter
    let size: [Int]
    let roundsCrop: Bool
    let output: String
    let labels: [String]?
    let isRegression: Bool?
}

/// Does for an image classifier or encoder what edgekiln's Python host does.
struct ImageModel {
    let settings: ImageSettings
    private let runner: Runner

    var scoresName: String { settings.isRegression == true ? "logits" : "probabilities" }

    init(_ folder: URL, _ graph: Graph, _ runner: Runner) throws {
        (settings, self.runner) = (try graph.settings(in: folder), runner)
    }

    /// Resizes a picture and cuts out its centre. It gives the planes of red, green and blue, from 0 to 255.
    func pixels(_ picture: Picture) throws -> [Float] {
        let (height, width) = resizedSize(picture)
        if width * height > mostPixels {
            throw ReleaseError.refusedInput("The picture is too narrow to resize. Crop it.")
        }
        let (rows, columns) = (centre(height, settings.size[0]), centre(width, settings.size[1]))
        return picture.resized(height: height, width: width, filter: settings.resample, rows: rows, columns: columns)
    }

    func run(_ pixels: [Float]) throws -> [String: Output] {
        try runner.run(
            "L1", ["image": Tensor(pixels, as: TensorType(dtype: "float32", shape: [1, 3] + settings.size))])
    }

    private func resizedSize(_ picture: Picture) -> (height: Int, width: Int) {
        switch settings.resize {
        case .exactly(let height, let width): return (height, width)
        case .shorterSide(let side):
            let longer = side * max(picture.width, picture.height) / min(picture.width, picture.height)
            return picture.width <= picture.height ? (longer, side) : (side, longer)
        }
    }

    private func centre(_ whole: Int, _ kept: Int) -> Range<Int> {
        let start = Int((Double(whole - kept) / 2).rounded(settings.roundsCrop ? .toNearestOrEven : .down))
        return start..<start + kept
    }
}
