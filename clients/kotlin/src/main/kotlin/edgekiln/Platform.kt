package edgekiln

internal val isAndroid = System.getProperty("java.vm.name") == "Dalvik"

/** Marks code that only a desktop JVM runs, which the build's check of Android's API passes over. */
@Retention(AnnotationRetention.BINARY)
internal annotation class NotOnAndroid
