import Foundation

/// One input of a call, in row-major order.
package struct Tensor: Codable {
    package let dtype: String
    package let shape: [Int]
    package let data: Data
}

extension Tensor {
    init(_ values: [Float], as type: TensorType) {
        let data =
            switch type.dtype {
            case "float16": values.map { Float16($0) }.withUnsafeBytes { Data($0) }
            case "int32": values.map { Int32($0) }.withUnsafeBytes { Data($0) }
            default: values.withUnsafeBytes { Data($0) }
            }
        self.init(dtype: type.dtype, shape: type.shape, data: data)
    }
}

/// One output of a call, in row-major order.
package struct Output: Codable {
    package let values: [Float]
    package let shape: [Int]

    var width: Int { shape.last ?? 1 }

    func row(_ index: Int) -> [Float] { Array(values[index * width..<(index + 1) * width]) }
}

/// A loaded package. Any number of threads may call it.
package protocol Runner {
    func run(_ function: String, _ inputs: [String: Tensor]) throws -> [String: Output]
}

/// A loaded tokenizer.json.
package protocol Tokenizing {
    var unknownId: Int? { get }

    /// Adds no special tokens.
    func ids(_ text: String) -> [Int]

    func token(_ id: Int) -> String?
}

/// Is all that the library needs of Apple's frameworks and of swift-transformers.
package protocol Platform {
    func runner(for graph: Graph, in folder: URL, contentId: String) throws -> Runner
    func tokenizer(_ file: URL, splitsSpecialTokens: Bool) throws -> Tokenizing
    func picture(_ file: URL) throws -> Picture
    func sha256(_ file: URL) throws -> String
}
