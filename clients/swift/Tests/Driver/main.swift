// Takes a release's folder, and runs its self-test. On a Mac that is on Core ML. Elsewhere, the program that started
// this one stands in for the platform, and may give further texts: each request and each reply is a line of JSON.

import EdgeKiln
import Foundation

struct Request: Encodable {
    let kind: String
    var text: String?
    var id: Int?
    var inputs: [String: Tensor]?
    var answer: [[String]]?
}

func ask<Reply: Decodable>(_ request: Request) throws -> Reply {
    FileHandle.standardOutput.write(try JSONEncoder().encode(request) + Data("\n".utf8))
    return try JSONDecoder().decode(Reply.self, from: Data((readLine() ?? "").utf8))
}

struct StandIn: Platform, Runner, Tokenizing {
    struct Pixels: Decodable {
        let width: Int
        let height: Int
        let rgba: Data
        let orientation: Int
    }

    var unknownId: Int? { try? ask(Request(kind: "unknown")) }

    func runner(for graph: Graph, in folder: URL, contentId: String) -> Runner { self }
    func tokenizer(_ file: URL, splitsSpecialTokens: Bool) -> Tokenizing { self }
    func sha256(_ file: URL) throws -> String { try ask(Request(kind: "sha256", text: file.path)) }
    func ids(_ text: String) -> [Int] { (try? ask(Request(kind: "ids", text: text))) ?? [] }
    func token(_ id: Int) -> String? { try? ask(Request(kind: "token", id: id)) }

    func run(_ function: String, _ inputs: [String: Tensor]) throws -> [String: Output] {
        try ask(Request(kind: "run", text: function, inputs: inputs))
    }

    func picture(_ file: URL) throws -> Picture {
        let given: Pixels = try ask(Request(kind: "picture", text: file.path))
        return try Picture(width: given.width, height: given.height, rgba: Array(given.rgba)).turned(given.orientation)
    }
}

/// Gives the rows of a result as texts.
func result(of call: [String], from release: Release) throws -> [[String]] {
    func numbers(_ values: [Float]) -> [[String]] { [values.map { "\($0)" }] }
    switch call[0] {
    case "labels": return try release.labels(call[1]).map { [$0.label, "\($0.score ?? 0)", $0.text ?? ""] }
    case "entities": return try release.entities(call[1]).map { [$0.label, "\($0.score ?? 0)", $0.text ?? ""] }
    case "detect":
        return try release.detect(URL(fileURLWithPath: call[1])).map { [$0.label, "\($0.score)"] + numbers($0.box)[0] }
    case "segment": return numbers(try release.segment(URL(fileURLWithPath: call[1])).labels.map(Float.init))
    case "classify" where call.count > 2:
        return numbers(try release.classify(URL(fileURLWithPath: call[1]), Array(call[2...])))
    case "score": return numbers(try release.score(call[1], Array(call[2...])))
    case "answer": return [[try release.answer(call[1], call[2])]]
    case "classify": return numbers(try release.classify(URL(fileURLWithPath: call[1])))
    case "encode_query": return numbers(try release.encodeQuery(call[1]))
    default: return numbers(try release.encode(call[1]))
    }
}

do {
    let folder = URL(fileURLWithPath: CommandLine.arguments[1])
    #if canImport(CoreML)
        print("\(try Release.open(folder).selfTest()) test vectors hold")
    #else
        let release = try Release(folder, graph: nil, platform: StandIn())
        var last = [["\(try release.selfTest())"]]
        while let call: [String] = try ask(Request(kind: "next", answer: last)) {
            last = try result(of: call, from: release)
        }
    #endif
} catch {
    FileHandle.standardError.write(Data("\(error.localizedDescription)\n".utf8))
    exit(1)
}
