package edgekiln

import kotlinx.serialization.Serializable
import java.io.File
import kotlin.math.sqrt

@Serializable
private class Vectors(val graphs: Map<String, GraphVectors>)

@Serializable
private class GraphVectors(val labels: List<String> = emptyList(), val vectors: List<Vector>)

@Serializable
private class Vector(
    val name: String,
    val input: Input,
    val isRefused: Boolean = false,
    val ids: List<Int> = emptyList(),
    val typeIds: List<Int> = emptyList(),
    val arrays: Map<String, Values> = emptyMap(),
    val answer: List<String> = emptyList(),
    val ties: Map<Int, List<String>> = emptyMap(),
    val spans: List<List<Int>> = emptyList(),
    val entities: List<String>? = null,
)

@Serializable
internal class Input(
    val text: String = "",
    val pair: String? = null,
    val promptName: String? = null,
    val file: String? = null,
    val options: List<String> = emptyList(),
    val threshold: Float? = null,
)

/** Holds every [stride]th of [count] values. Another device's may be [within] that distance of them. */
@Serializable
private class Values(val count: Int, val stride: Int, val data: List<Double>, val within: Double) {
    fun distanceTo(given: FloatArray) =
        sqrt(data.withIndex().sumOf { (index, value) -> (given[index * stride] - value).let { it * it } })
}

internal fun replay(folder: File, name: String, graph: Graph, model: AutoCloseable, labels: List<String>): Int {
    val file = folder.resolve("vectors.json")
    val expected = (if (file.exists()) read<Vectors>(file, newest = 1).graphs[name] else null)
        ?.takeIf { it.vectors.isNotEmpty() }
        ?: throw UnsupportedRelease("$folder has no test vectors. Build it again with today's edgekiln.")
    val failures = expected.vectors.mapNotNull { vector ->
        val problem = try {
            difference(vector, observe(model, vector.input, inside(folder, graph.golden)))
        } catch (error: RefusedInput) {
            if (vector.isRefused) null else error.message
        }
        problem?.let { "${vector.name}: $it" }
    } + if (labels == expected.labels) emptyList() else listOf("the labels are not those that passed the gate")
    if (failures.isNotEmpty()) throw SelfTestFailed(failures)
    return expected.vectors.size
}

private fun difference(vector: Vector, found: Observed): String? {
    if (vector.isRefused) return "it is answered, but should be refused"
    if (found.tokens.map { it.id } != vector.ids) return "its token ids differ"
    if (vector.typeIds.isNotEmpty() && found.tokens.map { it.type } != vector.typeIds) return "its token types differ"
    if (found.spans != vector.spans) return "its tokens lie elsewhere in the text"
    for ((name, values) in vector.arrays) {
        val given = found.arrays[name]?.takeIf { it.size == values.count } ?: return "its $name has another size"
        val distance = values.distanceTo(given)
        val isClose = distance <= values.within
        if (!isClose) return "its $name is off by $distance, beyond ${values.within}"
    }
    if (vector.entities != null && found.entities != vector.entities) return "its entities differ"
    if (found.answer.size != vector.answer.size) return "its answer has another length"
    val wrong = vector.answer.indices.firstOrNull { index ->
        val allowed = vector.ties[index] ?: listOf(vector.answer[index])
        allowed.isNotEmpty() && found.answer[index] !in allowed
    }
    return wrong?.let { "it answers '${found.answer[it]}', and not '${vector.answer[it]}'" }
}
