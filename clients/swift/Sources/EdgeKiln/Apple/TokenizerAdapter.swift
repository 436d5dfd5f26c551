// Untested: this file needs a Mac, and has not been compiled. It follows the sources of swift-transformers 1.3.3.

#if canImport(CoreML)
    import Foundation
    import Hub
    import Tokenizers

    /// swift-transformers is a port of Hugging Face's tokenizers, and may differ. `selfTest()` shows whether it does.
    struct TokenizerAdapter: Tokenizing {
        private let tokenizer: Tokenizer

        var unknownId: Int? { tokenizer.unknownTokenId }

        init(_ file: URL, splitsSpecialTokens: Bool) throws {
            do {
                let data = try HubApi.shared.configuration(fileURL: file)  // It only reads the file.
                var fields = data.dictionary(or: [:])
                if splitsSpecialTokens {
                    let added = data["added_tokens"].array(or: [])
                    fields["added_tokens"] = Config(added.filter { !$0["special"].boolean(or: false) })
                }
                // It picks the algorithm by a class's name. The file's own normalizer does any lower-casing.
                let model = data["model"]
                let kind = model["type"].string(or: "BPE")
                let classes = ["WordPiece": "BertTokenizer", "Unigram": "XLMRobertaTokenizer"]
                var settings: [String: Config] = [
                    "tokenizer_class": Config(classes[kind] ?? "GPT2Tokenizer"),
                    "do_lower_case": Config(false),
                    "fuse_unk": Config(model["fuse_unk"].boolean(or: kind == "Unigram")),
                ]
                settings["unk_token"] = model["unk_token"].string().map { Config($0) }
                tokenizer = try AutoTokenizer.from(tokenizerConfig: Config(settings), tokenizerData: Config(fields))
            } catch {
                throw ReleaseError.unsupported("\(file.path) does not load (\(error)). Tokenize in the app.")
            }
        }

        func ids(_ text: String) -> [Int] {
            // Its own `encode` would end the process on a token without an id.
            tokenizer.tokenize(text: text).compactMap { tokenizer.convertTokenToId($0) }
        }

        func token(_ id: Int) -> String? { tokenizer.convertIdToToken(id) }
    }
#endif
