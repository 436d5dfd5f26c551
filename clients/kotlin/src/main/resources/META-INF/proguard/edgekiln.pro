# Native code finds these classes by name.
-keep class ai.onnxruntime.** { *; }
-keep class ai.djl.huggingface.tokenizers.jni.** { *; }
# Only a desktop JVM reaches these.
-dontwarn java.awt.**
-dontwarn javax.imageio.**
