{# Has the assembler take in the file of weights. #}

/* The weights lie beside this file, under its name with ".weights" added. If your build changes __FILE__, define
 * {{ PP }}_WEIGHTS_FILE as their path. Their digest is {{ weights.digest }}. */
#ifndef {{ PP }}_WEIGHTS_FILE
#define {{ PP }}_WEIGHTS_FILE __FILE__ ".weights"
#endif
#if !defined(__GNUC__) && !defined(__clang__)
#error "Weights in a file need the .incbin of gcc or clang."
#elif defined(__APPLE__)
#define {{ PP }}_SECTION ".const"
#define {{ PP }}_AFTERWARDS ".text"
#elif defined(_WIN32)
#define {{ PP }}_SECTION ".section .rdata,\"dr\""
#define {{ PP }}_AFTERWARDS ".text"
#elif defined(__wasm__)
#define {{ PP }}_SECTION ".section .rodata.{{ pp }}_weights,\"\",@"
#define {{ PP }}_AFTERWARDS ".size {{ pp }}_weights, {{ weights.size }}"
#else
#define {{ PP }}_SECTION ".pushsection .rodata.{{ pp }}_weights,\"a\""
#define {{ PP }}_AFTERWARDS ".popsection"
#endif
#ifdef __clang__ /* which cannot measure the file in an .if. This moves backwards, and fails, on any other size. */
#define {{ PP }}_SIZE_CHECK "1: .org 1b + (1b - {{ pp }}_weights) - {{ weights.size }}\n.org {{ pp }}_weights + {{ weights.size }}\n"
#else
#define {{ PP }}_SIZE_CHECK \
    ".if . - {{ pp }}_weights != {{ weights.size }}\n.error \"The file of weights belongs to another policy.\"\n.endif\n"
#endif
__asm__({{ PP }}_SECTION "\n.balign 64\n{{ pp }}_weights:\n.incbin \"" {{ PP }}_WEIGHTS_FILE "\"\n"
        {{ PP }}_SIZE_CHECK {{ PP }}_AFTERWARDS "\n");
#ifdef _WIN32
extern const char {{ pp }}_weights[] __asm__("{{ pp }}_weights");
#else
extern const char {{ pp }}_weights[] __asm__("{{ pp }}_weights") __attribute__((visibility("hidden")));
#endif
