package edgekiln

import ai.onnxruntime.OnnxTensor
import ai.onnxruntime.OrtEnvironment
import ai.onnxruntime.OrtException
import ai.onnxruntime.OrtSession
import kotlinx.serialization.json.jsonPrimitive
import java.io.File
import java.nio.FloatBuffer
import java.nio.LongBuffer

/** One input or output of a call, in row-major order. */
internal class Tensor(val values: FloatArray, val shape: List<Int>) {
    val width = shape.last()
    val rows get() = values.size / width

    fun row(index: Int) = values.copyOfRange(index * width, (index + 1) * width)
}

/** Runs one ONNX file. onnxruntime lets any number of threads call it at once. */
internal class Session(folder: File, graph: Graph, threads: Int) : AutoCloseable {
    private val session = try {
        OrtSession.SessionOptions().use { options ->
            options.setIntraOpNumThreads(threads)
            // Idle threads would spin between two calls, which drains a battery.
            options.addConfigEntry("session.force_spinning_stop", "1")
            environment.createSession(inside(folder, graph.artifact).path, options)
        }
    } catch (error: OrtException) {
        val oldest = graph.needs["oldest_runtime"]?.jsonPrimitive?.content ?: "a newer onnxruntime"
        throw UnsupportedRelease("${graph.artifact} does not load (${error.message}). It needs $oldest.", error)
    }

    /** Takes one row of whole numbers for each input. */
    fun runRows(inputs: Map<String, LongArray>) = call { tensors ->
        for ((name, row) in inputs) {
            val shape = longArrayOf(1, row.size.toLong())
            tensors[name] = OnnxTensor.createTensor(environment, LongBuffer.wrap(row), shape)
        }
    }

    fun run(inputs: Map<String, Tensor>) = call { tensors ->
        for ((name, given) in inputs) {
            val shape = given.shape.map(Int::toLong).toLongArray()
            tensors[name] = OnnxTensor.createTensor(environment, FloatBuffer.wrap(given.values), shape)
        }
    }

    override fun close() = session.close()

    private fun call(fill: (MutableMap<String, OnnxTensor>) -> Unit): Map<String, Tensor> {
        val tensors = HashMap<String, OnnxTensor>()
        try {
            fill(tensors)
            return session.run(tensors).use { results ->
                session.outputNames.associateWith { name ->
                    val tensor = results[name].get() as OnnxTensor
                    Tensor(tensor.floatBuffer.array(), tensor.info.shape.map(Long::toInt))
                }
            }
        } catch (error: OrtException) {
            throw RefusedInput("onnxruntime cannot run this input (${error.message}). Try a shorter one.", error)
        } finally {
            tensors.values.forEach { it.close() }
        }
    }

    private companion object {
        val environment: OrtEnvironment by lazy {
            if (isAndroid) {
                // onnxruntime reads this as it starts. The Android classes that this compiles against are older than Os.
                Class.forName("android.system.Os")
                    .getMethod("setenv", String::class.java, String::class.java, Boolean::class.javaPrimitiveType)
                    .invoke(null, "ORT_DISABLE_TELEMETRY", "1", true)
            }
            OrtEnvironment.getEnvironment().apply { setTelemetry(false) }
        }
    }
}
