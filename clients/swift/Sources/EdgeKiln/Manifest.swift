import Foundation

private struct Versioned: Decodable {
    let formatVersion: Int?
}

/// Reads one of a release's JSON files, and refuses a format beyond `newest`.
func read<Content: Decodable>(_ file: URL, newest: Int) throws -> Content {
    let decoder = JSONDecoder()
    decoder.keyDecodingStrategy = .convertFromSnakeCase
    guard let data = try? Data(contentsOf: file) else { throw ReleaseError.damaged("\(file.path) is missing") }
    if let format = try? decoder.decode(Versioned.self, from: data).formatVersion, format > newest {
        throw ReleaseError.unsupported("\(file.path) is in format \(format). Use this library's newest version.")
    }
    guard let content = try? decoder.decode(Content.self, from: data) else {
        throw ReleaseError.damaged("\(file.path) cannot be read")
    }
    return content
}

func inside(_ folder: URL, _ name: String) throws -> URL {
    if name.hasPrefix("/") || name.split(separator: "/").contains("..") {
        throw ReleaseError.damaged("\(name) is outside the release")
    }
    return folder.appendingPathComponent(name)
}

struct Manifest: Decodable {
    let target: String
    let files: [String: String]
    let graphs: [String: Graph]

    func checkFiles(in folder: URL, with platform: Platform) throws {
        // An app's own README may be in the place of the release's.
        for (name, expected) in files.sorted(by: <) where name != "README.md" {
            let file = try inside(folder, name)
            guard let found = try? platform.sha256(file) else { throw ReleaseError.damaged("\(file.path) is missing") }
            if found != expected { throw ReleaseError.damaged("\(file.path) is not the file that passed the gate") }
        }
    }

    /// Names the content of a graph's package, so that its compiled form can be kept.
    func contentId(of graph: Graph) -> String {
        files.filter { $0.key.hasPrefix(graph.artifact + "/") }.sorted(by: <).map { $0.value.prefix(16) }.joined()
    }
}

package struct Graph: Decodable {
    package struct Needs: Decodable {
        package let function: String?  // The package's name for all of `functions`, if it has only one.
        package let imageInput: String?
        package let oldestRuntime: String?
    }

    package struct Options: Decodable {
        package let computeUnits: String?
    }

    package let artifact: String
    package let needs: Needs?
    package let runnerOptions: Options
    let host: String
    let golden: String
    let truncate: Bool
    let encoder: String?
    let functions: [String: Signature]

    func settings<Content: Decodable>(in folder: URL) throws -> Content {
        try read(inside(folder, "\(host)/host.json"), newest: 6)
    }
}

struct Signature: Decodable {
    let inputs: [String: TensorType]
}

struct TensorType: Decodable {
    let dtype: String
    let shape: [Int]
}

/// Holds what every host.json has.
struct HostFile: Decodable {
    let host: String
    let ownClass: String?
}
