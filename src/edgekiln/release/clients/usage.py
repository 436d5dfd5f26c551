"""Writes the part of a release's README that shows an app how to use a client library."""

_KOTLIN = """```kotlin
val release = Release.open(context.assets, "{release}", context.cacheDir{graph})
val result = release.{call}
release.selfTest() // In the app's own tests: it replays vectors.json on the phone.
```

Put this folder into the app's assets as `{release}`, and `import edgekiln.Release`. The library is not published, so
run `mvn install` in `clients/kotlin` of an edgekiln checkout, and add this to the app's `build.gradle.kts`:

```gradle
repositories {{ mavenLocal() }}
dependencies {{
    implementation("edgekiln:edgekiln-client:0.1.0")
    implementation("com.microsoft.onnxruntime:onnxruntime-android:1.29.0")
    implementation("ai.djl.android:tokenizer-native:0.33.0")
}}
```"""
_SWIFT = """```swift
let release = try Release.open(Bundle.main.resourceURL!.appendingPathComponent("{release}"){graph})
let result = try release.{call}
try release.selfTest()  // In the app's own tests: it replays vectors.json on the phone.
```

Add this folder to the Xcode project as a folder reference named `{release}`, so that it is copied as it is, and
`import EdgeKiln`. The package is not published, so choose File > Add Package Dependencies > Add Local, and pick
`clients/swift` in an edgekiln checkout. Its calls of Core ML have not been compiled or run."""
_LANGUAGES = {"kotlin": (_KOTLIN, ', graph = "{}"'), "swift": (_SWIFT, ', graph: "{}"')}


def with_client(language: str, release: str, graph: str | None, call: str) -> str:
    text, naming = _LANGUAGES[language]
    return text.format(release=release, graph=naming.format(graph) if graph else "", call=call)
