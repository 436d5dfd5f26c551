package edgekiln

/** Every error of this library is one of these. Its message says what to do. */
sealed class ReleaseException(message: String, cause: Throwable? = null) : RuntimeException(message, cause)

/** A file is missing, or is not the one that passed the gate. */
class DamagedRelease(problem: String, cause: Throwable? = null) :
    ReleaseException("$problem. Copy the release into the app again.", cause)

/** The release is whole, but this library, or this method of it, cannot run it. */
class UnsupportedRelease(message: String, cause: Throwable? = null) : ReleaseException(message, cause)

/** The release does not take this input. */
class RefusedInput(message: String, cause: Throwable? = null) : ReleaseException(message, cause)

class ReleaseClosed : ReleaseException("This release has been closed. Open it again.")

/** Each of the [failures] names a test vector, and how this device's result differs. */
class SelfTestFailed(val failures: List<String>) :
    ReleaseException("Do not ship this: it differs from what passed the gate.\n" + failures.joinToString("\n"))
