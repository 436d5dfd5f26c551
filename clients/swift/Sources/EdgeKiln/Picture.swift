import Foundation

let mostPixels = 64_000_000

/// An upright picture. `rgba` has its rows from the top, and its colours are not multiplied by alpha.
public struct Picture: Sendable {
    public let width: Int
    public let height: Int
    public let rgba: [UInt8]

    public init(width: Int, height: Int, rgba: [UInt8]) throws {
        if width < 1 || height < 1 || rgba.count != 4 * width * height {
            throw ReleaseError.refusedInput(
                "\(rgba.count) bytes make no picture of \(width) x \(height). Give 4 a pixel.")
        }
        (self.width, self.height, self.rgba) = (width, height, rgba)
    }

    /// Gives red, green or blue for 0, 1 or 2. A transparent pixel lies on white.
    func channel(_ index: Int) -> [UInt8] {
        stride(from: 0, to: rgba.count, by: 4).map { (at: Int) -> UInt8 in
            let value = Int(rgba[at + index])
            let alpha = Int(rgba[at + 3])
            let ground: Int = 255 * (255 - alpha)
            return UInt8((value * alpha + ground + 127) / 255)
        }
    }

    /// Undoes an EXIF orientation.
    package func turned(_ orientation: Int) throws -> Picture {
        guard (2...8).contains(orientation) else { return self }
        let (across, down) = orientation > 4 ? (height, width) : (width, height)
        let pixels = (0..<width * height).flatMap { at in
            let (x, y) = orientation > 4 ? (at / across, at % across) : (at % across, at / across)
            let row = [3, 4, 6, 7].contains(orientation) ? height - 1 - y : y
            let column = [2, 3, 7, 8].contains(orientation) ? width - 1 - x : x
            return rgba[(4 * (row * width + column))...].prefix(4)
        }
        return try Picture(width: across, height: down, rgba: pixels)
    }
}
