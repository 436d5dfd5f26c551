import Foundation

/// Every error of this library is one of these. Its description says what to do.
public enum ReleaseError: LocalizedError {
    /// A file is missing, or is not the one that passed the gate.
    case damaged(String)
    /// The release is whole, but this library, or this method of it, cannot run it.
    case unsupported(String)
    /// The release does not take this input.
    case refusedInput(String)
    /// Each failure names a test vector, and how this device's result differs.
    case selfTestFailed([String])

    public var errorDescription: String? {
        switch self {
        case .damaged(let problem): "\(problem). Copy the release into the app again."
        case .unsupported(let message), .refusedInput(let message): message
        case .selfTestFailed(let failures):
            (["Do not ship this: it differs from what passed the gate."] + failures).joined(separator: "\n")
        }
    }
}
