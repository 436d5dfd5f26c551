import Foundation

// The weights are whole numbers with so many bits behind the point, so that every device gets the same pixels.
private let bits = 22

/// The filters, by Pillow's numbers for them.
enum Filter: Int {
    case nearest, lanczos, bilinear, bicubic, box, hamming

    /// How far it reaches to either side.
    var reach: Double { [0, 3, 1, 2, 0.5, 1][rawValue] }

    func weight(_ x: Double) -> Double {
        let size = abs(x)
        switch self {
        case .nearest: return 1
        case .lanczos: return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0
        case .bilinear: return max(1 - size, 0)
        case .bicubic where size < 1: return (1.5 * size - 2.5) * size * size + 1
        case .bicubic: return size < 2 ? (((size - 5) * size + 8) * size - 4) * -0.5 : 0
        case .box: return x > -0.5 && x <= 0.5 ? 1 : 0
        case .hamming where x == 0: return 1
        case .hamming: return size < 1 ? sinc(x) * (Double(Float(0.54)) + Double(Float(0.46)) * cos(.pi * x)) : 0
        }
    }
}

private func sinc(_ x: Double) -> Double { x == 0 ? 1 : sin(.pi * x) / (.pi * x) }

extension Picture {
    /// Resizes as Pillow does, and gives the `rows` and `columns` of the planes of red, green and blue.
    func resized(height: Int, width: Int, filter: Filter, rows: Range<Int>, columns: Range<Int>) -> [Float] {
        let across = Resampler(size: self.width, resized: width, kept: columns, filter: filter)
        let down = Resampler(size: self.height, resized: height, kept: rows, filter: filter)
        // Each pass rounds, so their order shows in the result.
        let isHeightFirst = self.height > height && self.height - height > 2 * (self.width - width)
        return (0..<3).flatMap { index in
            isHeightFirst
                ? across.eachRow(down.eachColumn(channel(index), columns: self.width), rows: rows.count)
                : down.eachColumn(across.eachRow(channel(index), rows: self.height), columns: columns.count)
        }.map(Float.init)
    }
}

/// Resizes one axis from `size` to `resized`, and computes only the pixels that are `kept`.
private struct Resampler {
    private let taps: [(first: Int, weights: [Int])]

    init(size: Int, resized: Int, kept: Range<Int>, filter: Filter) {
        let scale = Double(size) / Double(resized)
        let widening = max(scale, 1)
        // Pillow finds the nearest pixel by adding up steps, which rounds otherwise than a product.
        let nearest = Array(sequence(first: scale / 2) { $0 + scale }.prefix(resized))
        taps = kept.map { place in
            guard (0..<resized).contains(place) else { return (0, []) }
            if filter == .nearest || size == resized { return (Int(nearest[place]), [1 << bits]) }
            let centre = (Double(place) + 0.5) * scale
            let first = max(Int(centre - filter.reach * widening + 0.5), 0)
            let end = min(Int(centre + filter.reach * widening + 0.5), size)
            let exact = (first..<end).map { filter.weight((Double($0) - centre + 0.5) * (1 / widening)) }
            let total = exact.reduce(0, +)
            return (first, exact.map { Int($0 / total * Double(1 << bits) + ($0 < 0 ? -0.5 : 0.5)) })
        }
    }

    func eachRow(_ pixels: [UInt8], rows: Int) -> [UInt8] {
        (0..<rows).flatMap { row in
            taps.map { weighted(pixels, from: row * (pixels.count / rows) + $0.first, by: 1, $0.weights) }
        }
    }

    func eachColumn(_ pixels: [UInt8], columns: Int) -> [UInt8] {
        taps.flatMap { tap in
            (0..<columns).map { weighted(pixels, from: tap.first * columns + $0, by: columns, tap.weights) }
        }
    }

    private func weighted(_ pixels: [UInt8], from start: Int, by step: Int, _ weights: [Int]) -> UInt8 {
        var sum = 1 << (bits - 1)
        for tap in weights.indices { sum += weights[tap] * Int(pixels[start + tap * step]) }
        return UInt8(clamping: sum >> bits)
    }
}

/// Resizes a plane of this `shape` as torch's bilinear filter does, which neither widens nor rounds.
func stretched(_ plane: [Float], _ shape: [Int], height: Int, width: Int) -> [Float] {
    func neighbours(_ size: Int, _ resized: Int) -> [(first: Int, second: Int, weight: Float)] {
        (0..<resized).map { index in
            let place: Float = max(Float(size) / Float(resized) * (Float(index) + 0.5) - 0.5, 0)
            let first = min(Int(place), size - 1)
            return (first, min(first + 1, size - 1), place - Float(first))
        }
    }
    func mixed(_ first: Float, _ second: Float, _ weight: Float) -> Float { first * (1 - weight) + second * weight }

    let (size, columns) = (shape[1], neighbours(shape[1], width))
    return neighbours(shape[0], height).flatMap { top, bottom, down in
        columns.map { (left: Int, right: Int, across: Float) -> Float in
            let upper = mixed(plane[top * size + left], plane[top * size + right], across)
            let lower = mixed(plane[bottom * size + left], plane[bottom * size + right], across)
            return mixed(upper, lower, down)
        }
    }
}
