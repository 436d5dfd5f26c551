// Untested: this file needs a Mac, and has not been compiled.

#if canImport(CoreML)
    import CoreML
    import CryptoKit
    import Foundation
    import ImageIO

    extension Release {
        /// Checks every file's hash, and compiles the package unless the app's cache has it.
        /// Name the `graph` if there are several.
        public static func open(_ folder: URL, graph: String? = nil) throws -> Release {
            try Release(folder, graph: graph, platform: Apple())
        }
    }

    private struct Apple: Platform {
        func runner(for graph: Graph, in folder: URL, contentId: String) throws -> Runner {
            let compiled = URL.cachesDirectory.appendingPathComponent(
                "edgekiln/\(graph.artifact)/\(contentId).mlmodelc")
            let (files, versions) = (FileManager.default, compiled.deletingLastPathComponent())
            if !files.fileExists(atPath: compiled.path) {
                do {
                    let made = try MLModel.compileModel(at: inside(folder, graph.artifact))
                    try files.createDirectory(at: versions, withIntermediateDirectories: true)
                    try files.moveItem(at: made, to: compiled)
                } catch  where !files.fileExists(atPath: compiled.path) {
                    let oldest = graph.needs?.oldestRuntime ?? "a newer system"
                    throw ReleaseError.unsupported("\(graph.artifact) does not load (\(error)). It needs \(oldest).")
                } catch {}  // Another thread was faster.
            }
            return CoreMLRunner(graph: graph, compiled: compiled)
        }

        func tokenizer(_ file: URL, splitsSpecialTokens: Bool) throws -> Tokenizing {
            try TokenizerAdapter(file, splitsSpecialTokens: splitsSpecialTokens)
        }

        func picture(_ file: URL) throws -> Picture {
            guard let source = CGImageSourceCreateWithURL(file as CFURL, nil),
                let image = CGImageSourceCreateImageAtIndex(source, 0, nil)
            else { throw ReleaseError.refusedInput("\(file.path) cannot be read as an image. Use PNG or JPEG.") }
            let properties = CGImageSourceCopyPropertiesAtIndex(source, 0, nil) as? [CFString: Any]
            return try Picture(image).turned(properties?[kCGImagePropertyOrientation] as? Int ?? 1)
        }

        func sha256(_ file: URL) throws -> String {
            SHA256.hash(data: try Data(contentsOf: file, options: .alwaysMapped))
                .map { String(format: "%02x", $0) }.joined()
        }
    }

    extension Picture {
        /// Takes the stored values, as Pillow does, and converts no colours.
        public init(_ image: CGImage) throws {
            if image.width * image.height > mostPixels {
                throw ReleaseError.refusedInput("The picture has over 64 million pixels. Scale it down.")
            }
            let isGrey = image.colorSpace?.model == .monochrome
            let own = image.colorSpace.flatMap { ($0.model == .rgb || isGrey) && $0.supportsOutput ? $0 : nil }
            let (count, area) = (isGrey ? 1 : 4, CGRect(x: 0, y: 0, width: image.width, height: image.height))
            var bytes = [UInt8](repeating: 255, count: count * image.width * image.height)  // A white ground.
            let isDrawn = bytes.withUnsafeMutableBytes { buffer in
                let context = CGContext(
                    data: buffer.baseAddress, width: image.width, height: image.height, bitsPerComponent: 8,
                    bytesPerRow: count * image.width,
                    space: own ?? (isGrey ? CGColorSpaceCreateDeviceGray() : CGColorSpaceCreateDeviceRGB()),
                    bitmapInfo: (isGrey ? CGImageAlphaInfo.none : .premultipliedLast).rawValue)
                context?.draw(image, in: area)
                return context != nil
            }
            if !isDrawn { throw ReleaseError.refusedInput("The picture's colours cannot be read. Use 8-bit RGB.") }
            try self.init(
                width: image.width, height: image.height, rgba: isGrey ? bytes.flatMap { [$0, $0, $0, 255] } : bytes)
        }
    }

    /// Keeps one MLModel for each function that has been called. Core ML lets one thread use each at a time.
    private final class CoreMLRunner: Runner {
        private let graph: Graph
        private let compiled: URL
        private let lock = NSLock()
        private var models: [String: MLModel] = [:]

        init(graph: Graph, compiled: URL) { (self.graph, self.compiled) = (graph, compiled) }

        func run(_ function: String, _ inputs: [String: Tensor]) throws -> [String: Output] {
            do {
                let given = try inputs.mapValues(graph.needs?.imageInput == nil ? Self.array : Self.image)
                let found = try lock.withLock {
                    try model(graph.needs?.function ?? function)
                        .prediction(from: MLDictionaryFeatureProvider(dictionary: given))
                }
                return found.featureNames.reduce(into: [:]) { outputs, name in
                    guard let array = found.featureValue(for: name)?.multiArrayValue else { return }
                    let values = MLShapedArray<Float>(converting: array)
                    outputs[name] = Output(values: values.scalars, shape: values.shape)
                }
            } catch {
                throw ReleaseError.unsupported("Core ML cannot run \(function) (\(error)). Try other compute units.")
            }
        }

        private func model(_ function: String) throws -> MLModel {
            if let loaded = models[function] { return loaded }
            let units: [String: MLComputeUnits] = [
                "cpu_only": .cpuOnly, "cpu_and_gpu": .cpuAndGPU, "cpu_and_ne": .cpuAndNeuralEngine,
            ]
            let configuration = MLModelConfiguration()
            configuration.computeUnits = units[graph.runnerOptions.computeUnits ?? "all"] ?? .all
            if graph.needs?.function == nil { configuration.functionName = function }
            let loaded = try MLModel(contentsOf: compiled, configuration: configuration)
            models[function] = loaded
            return loaded
        }

        private static func array(_ tensor: Tensor) throws -> MLFeatureValue {
            let types: [String: MLMultiArrayDataType] = ["float16": .float16, "int32": .int32]
            let array = try MLMultiArray(
                shape: tensor.shape.map { NSNumber(value: $0) }, dataType: types[tensor.dtype] ?? .float32)
            array.withUnsafeMutableBytes { bytes, _ in bytes.copyBytes(from: tensor.data) }
            return MLFeatureValue(multiArray: array)
        }

        private static func image(_ tensor: Tensor) throws -> MLFeatureValue {
            let (height, width) = (tensor.shape[2], tensor.shape[3])
            var made: CVPixelBuffer?
            CVPixelBufferCreate(nil, width, height, kCVPixelFormatType_32BGRA, nil, &made)
            guard let buffer = made else { throw CocoaError(.featureUnsupported) }
            CVPixelBufferLockBaseAddress(buffer, [])
            defer { CVPixelBufferUnlockBaseAddress(buffer, []) }
            let bytes = CVPixelBufferGetBaseAddress(buffer)?.assumingMemoryBound(to: UInt8.self)
            let rowBytes = CVPixelBufferGetBytesPerRow(buffer)
            let planes = tensor.data.withUnsafeBytes { Array($0.bindMemory(to: Float.self)) }
            for at in 0..<height * width {
                let start = at / width * rowBytes + 4 * (at % width)
                for channel in 0..<3 { bytes?[start + 2 - channel] = UInt8(planes[channel * height * width + at]) }
                bytes?[start + 3] = 255
            }
            return MLFeatureValue(pixelBuffer: buffer)
        }
    }
#endif
