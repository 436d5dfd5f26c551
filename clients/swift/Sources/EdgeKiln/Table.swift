import Foundation

/// The embedding table. It is mapped, so only the rows that are used take memory.
struct Table {
    private let data: Data
    private let start: Int
    private let isHalf: Bool

    init(_ file: URL) throws {
        // A .npy file has six bytes of magic, two of version and two for the length of a header in plain text.
        guard let mapped = try? Data(contentsOf: file, options: .alwaysMapped), mapped.count > 10 else {
            throw ReleaseError.damaged("\(file.path) cannot be read")
        }
        data = mapped
        start = 10 + Int(mapped[8]) + 256 * Int(mapped[9])
        isHalf = String(decoding: mapped.prefix(start), as: UTF8.self).contains("'<f2'")
    }

    func rows(_ ids: [Int], width: Int) throws -> [Float] {
        let size = width * (isHalf ? 2 : 4)
        if let id = ids.first(where: { start + ($0 + 1) * size > data.count }) {
            throw ReleaseError.refusedInput("The model has no embedding for token \(id). Take it out of the text.")
        }
        return data.withUnsafeBytes { bytes in
            ids.flatMap { id in
                let row = UnsafeRawBufferPointer(rebasing: bytes[(start + id * size)...].prefix(size))
                return isHalf
                    ? row.bindMemory(to: Float16.self).map { Float($0) } : Array(row.bindMemory(to: Float.self))
            }
        }
    }
}
