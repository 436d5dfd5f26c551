package edgekiln

import android.graphics.Bitmap
import android.graphics.BitmapFactory
import java.awt.color.ColorSpace
import java.awt.image.BufferedImage
import java.awt.image.DataBufferByte
import java.io.File
import java.io.IOException
import java.nio.ByteBuffer
import java.nio.ByteOrder
import javax.imageio.ImageIO

internal const val MAX_PIXELS = 64_000_000L

/** An upright picture. [argb] has its rows from the top, as `Bitmap.getPixels` gives them. */
class Picture(val width: Int, val height: Int, val argb: IntArray) {
    init {
        if (width < 1 || height < 1 || argb.size.toLong() != width.toLong() * height) {
            throw RefusedInput("${argb.size} pixels make no picture of $width x $height. Give one for each.")
        }
    }

    /** Gives red, green or blue for 0, 1 or 2. A transparent pixel lies on white. */
    internal fun channel(index: Int) = ByteArray(argb.size) {
        val alpha = argb[it] ushr 24
        val value = argb[it] shr 16 - 8 * index and 255
        (if (alpha == 255) value else (value * alpha + 255 * (255 - alpha) + 127) / 255).toByte()
    }

    private fun turned(orientation: Int): Picture {
        if (orientation !in 2..8) return this
        val (across, down) = if (orientation > 4) height to width else width to height
        val flipsRows = orientation in listOf(3, 4, 6, 7)
        val flipsColumns = orientation in listOf(2, 3, 7, 8)
        val pixels = IntArray(argb.size) {
            val x = if (orientation > 4) it / across else it % across
            val y = if (orientation > 4) it % across else it / across
            argb[(if (flipsRows) height - 1 - y else y) * width + if (flipsColumns) width - 1 - x else x]
        }
        return Picture(across, down, pixels)
    }

    companion object {
        /** Decodes a file with the platform's own decoder, and turns a JPEG upright. */
        @JvmStatic
        fun read(file: File): Picture {
            val decoded = try {
                if (isAndroid) AndroidDecoder.read(file) else DesktopDecoder.read(file)
            } catch (error: IOException) {
                null
            }
            return decoded?.turned(orientationOf(file))
                ?: throw RefusedInput("$file cannot be read as an image. Use PNG or JPEG.")
        }

        @JvmStatic
        fun fromBitmap(bitmap: Bitmap) = AndroidDecoder.of(bitmap)
    }
}

private fun checkSize(file: File, width: Int, height: Int) {
    if (width.toLong() * height > MAX_PIXELS) throw RefusedInput("$file has over 64 million pixels. Scale it down.")
}

private object AndroidDecoder {
    fun read(file: File): Picture? {
        val bounds = BitmapFactory.Options().apply { inJustDecodeBounds = true }
        BitmapFactory.decodeFile(file.path, bounds)
        checkSize(file, bounds.outWidth, bounds.outHeight)
        return BitmapFactory.decodeFile(file.path)?.let { bitmap -> of(bitmap).also { bitmap.recycle() } }
    }

    fun of(bitmap: Bitmap): Picture {
        val pixels = IntArray(bitmap.width * bitmap.height)
        bitmap.getPixels(pixels, 0, bitmap.width, 0, 0, bitmap.width, bitmap.height)
        return Picture(bitmap.width, bitmap.height, pixels)
    }
}

@NotOnAndroid
private object DesktopDecoder {
    fun read(file: File): Picture? {
        val image = ImageIO.read(file) ?: return null
        checkSize(file, image.width, image.height)
        if (image.type == BufferedImage.TYPE_3BYTE_BGR) {
            // This is what a photograph gives, and getRGB would take as long as decoding it.
            val bytes = (image.raster.dataBuffer as DataBufferByte).data
            fun channel(at: Int, index: Int) = bytes[3 * at + index].toInt() and 255 shl 8 * index
            val opaque = IntArray(bytes.size / 3) { 255 shl 24 or channel(it, 0) or channel(it, 1) or channel(it, 2) }
            return Picture(image.width, image.height, opaque)
        }
        val pixels = image.getRGB(0, 0, image.width, image.height, null, 0, image.width)
        if (image.colorModel.colorSpace.type == ColorSpace.TYPE_GRAY) {
            // Java takes grey values for linear light, and would brighten them.
            val white = (1 shl image.sampleModel.getSampleSize(0)) - 1
            val greys = image.raster.getSamples(0, 0, image.width, image.height, 0, null as IntArray?)
            for (at in pixels.indices) {
                pixels[at] = (pixels[at] shr 24 shl 24) + (greys[at] * 255 + white / 2) / white * 0x010101
            }
        }
        return Picture(image.width, image.height, pixels)
    }
}

/** Reads the orientation from a JPEG's EXIF data. Any other file, and any damaged data, count as upright. */
private fun orientationOf(file: File): Int = runCatching {
    val start = ByteArray(1 shl 17).also { bytes -> file.inputStream().use { it.read(bytes) } }
    val data = ByteBuffer.wrap(start)
    var at = 2
    while (data.getShort(at) != 0xFFE1.toShort() || String(start, at + 4, 4) != "Exif") {
        check(start[at] == 0xFF.toByte())
        at += 2 + data.getChar(at + 2).code
    }
    val tiff = at + 10
    data.order(if (start[tiff] == 'I'.code.toByte()) ByteOrder.LITTLE_ENDIAN else ByteOrder.BIG_ENDIAN)
    val directory = tiff + data.getInt(tiff + 4)
    val entries = (0 until data.getChar(directory).code).map { directory + 2 + 12 * it }
    data.getChar(entries.first { data.getChar(it).code == 0x0112 } + 8).code
}.getOrDefault(1)
