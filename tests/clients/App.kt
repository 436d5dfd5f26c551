// Uses the library as an app does. It takes a release's folder and a folder for copies.

import android.content.Context
import edgekiln.Release
import edgekiln.ReleaseException
import java.io.File

/** Android's classes do not run on a desktop, so this is only compiled. */
fun onAndroid(context: Context, text: String) {
    // THE THREE LINES
}

fun main(arguments: Array<String>) {
    val (folder, cache) = arguments.map(::File)
    fun open() = Release.open("app", cache) { folder.resolve(it).inputStream() }
    open().close()
    cache.walk().first { it.name == "tokenizer.json" }.writeText("damaged")
    val release = open()
    check(release.selfTest() > 5)

    val texts = List(400) { "the fog ${it % 7}" }
    check(texts.parallelStream().map { release.labels(it) }.toList() == texts.map { release.labels(it) })
    println(release.labels("the fog")[0].label)

    fun errorOf(call: () -> Unit) = (runCatching(call).exceptionOrNull() as ReleaseException).javaClass.simpleName
    println(errorOf { release.labels("half \ud83d") })
    release.close()
    release.close()
    println(errorOf { release.labels("the fog") })
}
