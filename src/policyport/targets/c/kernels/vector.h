#pragma once

/* Vectors of PP_LANES floats, in the widest instruction set that the compiler's flags allow.
 * Define PP_PORTABLE to get plain C on any machine.
 *
 * The `_some` functions touch only the first `count` lanes (at least one), and no memory past them.
 * pp_above(a, b) and pp_below(a, b) give the greater and the lesser, and NaN if `b` is NaN.
 * PP_FUSED says whether pp_fma is sure to round only once.
 * pp_two_to(n) is 2^n for a whole n from -126 to 127. */

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define PP_INLINE static inline __attribute__((always_inline, unused))
#elif defined(__GNUC__)
#define PP_INLINE static inline __attribute__((unused))
#else
#define PP_INLINE static inline
#endif

#if defined(__GNUC__)
#define PP_OUTLINE static __attribute__((noinline, unused))
#define PP_ALIGNED __attribute__((aligned(PP_LANES > 1 ? 64 : 4)))
#else
#define PP_OUTLINE static
#define PP_ALIGNED
#endif

/* An array of accumulators stays in registers only if every loop over it is unrolled. */
#if defined(__GNUC__) && __GNUC__ >= 8
#define PP_UNROLL _Pragma("GCC unroll 16")
#define PP_PAIRS _Pragma("GCC unroll 2")
#else
#define PP_UNROLL
#define PP_PAIRS
#endif

/* Added to a whole number n, this leaves n + 127 in a float's lowest bits. */
#define PP_EXPONENT_BIAS 8388735.0f

/* A float16 becomes a float in three steps: extend its sign and move it up 13 bits, clear the gap between sign and
 * exponent, and multiply by 2^112. */
#define PP_HALF_GAP 0x70000000
#define PP_HALF_SCALE 5.192296858534828e33f

#if defined(__AVX512F__) && !defined(PP_PORTABLE)
#include "vector_avx512.h"
#elif defined(__AVX2__) && (defined(__FMA__) || defined(_MSC_VER)) && !defined(PP_PORTABLE)
#include "vector_avx2.h"
#elif (defined(__SSE2__) || defined(_M_X64)) && !defined(PP_PORTABLE)
#include "vector_sse2.h"
#elif defined(__aarch64__) && defined(__ARM_NEON) && !defined(PP_PORTABLE)
#include "vector_neon.h"
#elif defined(__wasm_simd128__) && !defined(PP_PORTABLE)
#include "vector_wasm.h"
#else
#include "vector_portable.h"
#endif

PP_INLINE int pp_least(int a, int b) { return a < b ? a : b; }

PP_INLINE pp_vec pp_load_upto(const float *p, int count) {
    return count >= PP_LANES ? pp_load(p) : pp_load_some(p, count);
}

PP_INLINE void pp_store_upto(float *p, pp_vec v, int count) {
    if (count >= PP_LANES) pp_store(p, v);
    else pp_store_some(p, v, count);
}

PP_INLINE pp_vec pp_clamp(pp_vec x, float low, float high) {
    return pp_below(pp_splat(high), pp_above(pp_splat(low), x));
}

PP_INLINE pp_vec pp_relu(pp_vec x) { return pp_above(pp_splat(0.0f), x); }

/* Unlike the bare instructions, these give NaN if either side is NaN. */
PP_INLINE pp_vec pp_maximum(pp_vec a, pp_vec b) { return pp_select(pp_eq(a, a), pp_above(a, b), a); }
PP_INLINE pp_vec pp_minimum(pp_vec a, pp_vec b) { return pp_select(pp_eq(a, a), pp_below(a, b), a); }

/* The first address in a caller's buffer at which a vector crosses no cache line. */
PP_INLINE char *pp_aligned(void *buffer) { return (char *)buffer + (64 - (uintptr_t)buffer % 64) % 64; }
