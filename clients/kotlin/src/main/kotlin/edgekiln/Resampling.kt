package edgekiln

import kotlin.math.PI
import kotlin.math.abs
import kotlin.math.cos
import kotlin.math.sin

// The weights are whole numbers with so many bits behind the point, so that every device gets the same pixels.
private const val BITS = 22

/** The filters, in the order of Pillow's numbers for them. Each reaches so far to either side. */
internal enum class Filter(val reach: Double, val weight: (Double) -> Double) {
    NEAREST(0.0, { 1.0 }),
    LANCZOS(3.0, { if (it >= -3 && it < 3) sinc(it) * sinc(it / 3) else 0.0 }),
    BILINEAR(1.0, { maxOf(1 - abs(it), 0.0) }),
    BICUBIC(2.0, { cubic(abs(it)) }),
    BOX(0.5, { if (it > -0.5 && it <= 0.5) 1.0 else 0.0 }),
    HAMMING(1.0, {
        if (it == 0.0) {
            1.0
        } else if (abs(it) < 1) {
            sinc(it) * (0.54f + 0.46f * cos(PI * it))
        } else {
            0.0
        }
    }),
}

private fun sinc(x: Double) = if (x == 0.0) 1.0 else sin(PI * x) / (PI * x)

private fun cubic(x: Double) = when {
    x < 1 -> (1.5 * x - 2.5) * x * x + 1
    x < 2 -> (((x - 5) * x + 8) * x - 4) * -0.5
    else -> 0.0
}

/** Resizes as Pillow does, and gives the [rows] and [columns] of the planes of red, green and blue. */
internal fun resized(
    picture: Picture,
    height: Int,
    width: Int,
    filter: Filter,
    rows: IntRange,
    columns: IntRange,
): FloatArray {
    val across = Resampler(picture.width, width, columns, filter)
    val down = Resampler(picture.height, height, rows, filter)
    // Each pass rounds, so their order shows in the result.
    val isHeightFirst = picture.height > height && picture.height - height > 2 * (picture.width - width)
    val area = rows.count() * columns.count()
    val result = FloatArray(3 * area)
    for (channel in 0..2) {
        val given = picture.channel(channel)
        val plane = if (isHeightFirst) {
            across.eachRow(down.eachColumn(given, picture.width), rows.count())
        } else {
            down.eachColumn(across.eachRow(given, picture.height), columns.count())
        }
        for (at in plane.indices) result[channel * area + at] = (plane[at].toInt() and 255).toFloat()
    }
    return result
}

/** Resizes one axis from [size] to [resized], and computes only the pixels that are [kept]. */
private class Resampler(size: Int, resized: Int, kept: IntRange, filter: Filter) {
    private val scale = size.toDouble() / resized
    private val firsts = IntArray(kept.count())
    private val weights = Array(firsts.size) { IntArray(0) }

    init {
        val widening = maxOf(scale, 1.0)
        // Pillow finds the nearest pixel by adding up steps, which rounds otherwise than a product.
        val nearest = generateSequence(scale / 2) { it + scale }.take(resized).toList()
        for ((index, place) in kept.withIndex().filter { it.value in 0 until resized }) {
            val centre = (place + 0.5) * scale
            if (filter == Filter.NEAREST || size == resized) {
                firsts[index] = nearest[place].toInt()
                weights[index] = intArrayOf(1 shl BITS)
                continue
            }
            firsts[index] = maxOf((centre - filter.reach * widening + 0.5).toInt(), 0)
            val end = minOf((centre + filter.reach * widening + 0.5).toInt(), size)
            val exact = (firsts[index] until end).map { filter.weight((it - centre + 0.5) * (1 / widening)) }
            val total = exact.sum()
            weights[index] = exact.map { (it / total * (1 shl BITS) + if (it < 0) -0.5 else 0.5).toInt() }.toIntArray()
        }
    }

    fun eachRow(pixels: ByteArray, rows: Int): ByteArray {
        val result = ByteArray(rows * firsts.size)
        val width = pixels.size / rows
        for (row in 0 until rows) {
            for (column in firsts.indices) {
                val own = weights[column]
                val start = row * width + firsts[column]
                var sum = 0
                for (tap in own.indices) sum += own[tap] * (pixels[start + tap].toInt() and 255)
                result[row * firsts.size + column] = rounded(sum)
            }
        }
        return result
    }

    fun eachColumn(pixels: ByteArray, columns: Int): ByteArray {
        val result = ByteArray(firsts.size * columns)
        for (row in firsts.indices) {
            val sums = IntArray(columns)
            for ((tap, weight) in weights[row].withIndex()) {
                val start = (firsts[row] + tap) * columns
                for (column in 0 until columns) sums[column] += weight * (pixels[start + column].toInt() and 255)
            }
            for (column in 0 until columns) result[row * columns + column] = rounded(sums[column])
        }
        return result
    }

    private fun rounded(sum: Int) = (sum + (1 shl BITS - 1) shr BITS).coerceIn(0, 255).toByte()
}

/** Resizes a plane of this [shape] as torch's bilinear filter does, which neither widens nor rounds. */
internal inline fun stretched(shape: List<Int>, height: Int, width: Int, valueAt: (Int) -> Float): FloatArray {
    val (rows, columns) = neighbours(shape[0], height) to neighbours(shape[1], width)
    val size = shape[1]
    return FloatArray(height * width) {
        val (top, bottom, down) = rows[it / width]
        val (left, right, across) = columns[it % width]
        val upper = valueAt(top * size + left) * (1 - across) + valueAt(top * size + right) * across
        val lower = valueAt(bottom * size + left) * (1 - across) + valueAt(bottom * size + right) * across
        upper * (1 - down) + lower * down
    }
}

/** Holds the two pixels between which a new one lies, and the [weight] of the second. */
internal data class Neighbours(val first: Int, val second: Int, val weight: Float)

internal fun neighbours(size: Int, resized: Int) = List(resized) {
    val place = maxOf(size.toFloat() / resized * (it + 0.5f) - 0.5f, 0f)
    val first = minOf(place.toInt(), size - 1)
    Neighbours(first, minOf(first + 1, size - 1), place - first)
}
