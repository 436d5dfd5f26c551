package edgekiln

import java.io.File
import java.io.IOException
import java.io.InputStream
import java.nio.file.Files
import java.nio.file.StandardCopyOption
import java.security.MessageDigest

// An app's own may be in its place.
private const val README = "README.md"

internal fun checkFiles(folder: File, manifest: Manifest) {
    for ((name, expected) in manifest.files - README) {
        val file = inside(folder, name)
        if (!file.isFile) throw DamagedRelease("$file is missing")
        if (sha256(file) != expected) throw DamagedRelease("$file is not the file that passed the gate")
    }
}

/**
 * Gives a folder under [cache] with the release that [open] reads, since onnxruntime loads large models by path.
 * A file that is already there and right is not copied again, and those of an earlier version are deleted.
 */
internal fun unpacked(cache: File, name: String, open: (String) -> InputStream): File {
    val folder = cache.resolve("edgekiln").resolve(name.replace(Regex("[^\\w-]"), "_").ifEmpty { "_" })
    synchronized(Manifest) {
        try {
            copy(Manifest.NAME, folder, open)
            val files = Manifest.of(folder).files - README
            val wanted = (files.keys + Manifest.NAME).map { inside(folder, it) }.toSet()
            folder.walk().filter { it.isFile && it !in wanted }.forEach { it.delete() }
            for ((file, expected) in files) {
                if (!inside(folder, file).isFile || sha256(inside(folder, file)) != expected) copy(file, folder, open)
            }
        } catch (error: IOException) {
            throw DamagedRelease("$name cannot be copied to $folder (${error.message})", error)
        }
    }
    return folder
}

internal fun inside(folder: File, name: String): File {
    if (File(name).isAbsolute || ".." in name.split('/', '\\')) throw DamagedRelease("$name is outside the release")
    return folder.resolve(name)
}

private fun copy(name: String, folder: File, open: (String) -> InputStream) {
    val destination = inside(folder, name).apply { parentFile?.mkdirs() }
    val partial = File.createTempFile("partial", null, destination.parentFile)
    open(name).use { given -> partial.outputStream().use { given.copyTo(it) } }
    Files.move(partial.toPath(), destination.toPath(), StandardCopyOption.ATOMIC_MOVE)
}

private fun sha256(file: File): String {
    val digest = MessageDigest.getInstance("SHA-256")
    file.forEachBlock(1 shl 16) { bytes, count -> digest.update(bytes, 0, count) }
    return digest.digest().joinToString("") { "%02x".format(it) }
}
