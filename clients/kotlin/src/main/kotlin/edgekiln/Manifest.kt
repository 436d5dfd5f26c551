package edgekiln

import kotlinx.serialization.ExperimentalSerializationApi
import kotlinx.serialization.Serializable
import kotlinx.serialization.json.Json
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonNamingStrategy
import kotlinx.serialization.json.decodeFromJsonElement
import kotlinx.serialization.json.intOrNull
import kotlinx.serialization.json.jsonObject
import kotlinx.serialization.json.jsonPrimitive
import java.io.File
import java.io.IOException

@OptIn(ExperimentalSerializationApi::class)
internal val json = Json {
    ignoreUnknownKeys = true
    namingStrategy = JsonNamingStrategy.SnakeCase
}

/** Reads one of a release's JSON files, and refuses a format beyond [newest]. */
internal inline fun <reified T> read(file: File, newest: Int): T = try {
    val content = json.parseToJsonElement(file.readText())
    val format = content.jsonObject["format_version"]?.jsonPrimitive?.intOrNull ?: 1
    if (format > newest) throw UnsupportedRelease("$file is in format $format. Use this library's newest version.")
    json.decodeFromJsonElement<T>(content)
} catch (error: IOException) {
    throw DamagedRelease("$file is missing", error)
} catch (error: IllegalArgumentException) {
    throw DamagedRelease("$file cannot be read", error)
}

@Serializable
internal class Manifest(
    val target: String,
    val runtime: String? = null,
    val files: Map<String, String>,
    val graphs: Map<String, Graph>,
) {
    companion object {
        const val NAME = "manifest.json"

        fun of(folder: File) = read<Manifest>(folder.resolve(NAME), newest = 2)
    }
}

@Serializable
internal class Graph(
    val artifact: String,
    val host: String,
    val golden: String,
    val truncate: Boolean,
    val encoder: String? = null,
    val functions: Map<String, Signature>,
    val needs: Map<String, JsonElement> = emptyMap(),
)

@Serializable
internal class Signature(
    val inputs: Map<String, JsonElement>,
    val maxLength: Int? = null,
    val tried: Map<String, Int> = emptyMap(),
)

/** Holds what every host.json has. */
@Serializable
internal class HostFile(val host: String, val ownClass: String? = null) {
    companion object {
        const val NAME = "host.json"
        const val FORMAT = 6
    }
}
