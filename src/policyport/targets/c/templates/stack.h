{# The guard on `entry`, the function that provides its own workspace. It stands before that one's declaration. #}
/* WebAssembly and devices have small stacks, which overflow without a fault. There, {{ entry }} takes at most
 * {{ PP }}_STACK_BYTES. A larger workspace is static in WebAssembly without threads; elsewhere a call does not build. */
#if !defined({{ PP }}_STACK_BYTES) && (defined(__wasm__) || !(defined(__unix__) || defined(__APPLE__) || defined(_WIN32)))
#define {{ PP }}_STACK_BYTES 2048
#endif
#if !defined({{ PP }}_STACK_BYTES)
#define {{ PP }}_WORKSPACE_STORAGE
#elif {{ PP }}_WORKSPACE_BYTES <= {{ PP }}_STACK_BYTES
#define {{ PP }}_WORKSPACE_STORAGE
#elif defined(__wasm__) && !defined(__wasm_atomics__)
#define {{ PP }}_WORKSPACE_STORAGE static
#elif defined(__has_attribute)
#if __has_attribute(__error__)
__attribute__((__error__("it takes {{ workspace_bytes }} bytes of stack. Call {{ entry }}_with and give it a static buffer, or, if "
                         "the stack has room, compile every file with -D{{ PP }}_STACK_BYTES={{ workspace_bytes }}")))
#endif
#endif
