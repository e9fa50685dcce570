# The native library finds these by name when it is loaded.
-keep class {{ package }}.NativeBackend { native <methods>; }
