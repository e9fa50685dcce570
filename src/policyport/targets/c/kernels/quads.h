#pragma once
#include "vector.h"

/* Vectors of PP_LANES whole numbers of 32 bits, or of as many quads: groups of four bytes.
 *
 * pp_dot(sums, x, w) adds to each lane the four products of its inputs `x` and its signed weights `w`. Inputs are
 * unsigned, less PP_INPUT_SHIFT where the instructions take only signed bytes. Two neighbouring weights add up to at
 * most 128, or else the inputs have 7 bits, so that two products fit in 16 bits. The sums are then the same in every
 * instruction set.
 *
 * pp_store_low_bytes keeps the lowest byte of each float's bits. pp_highest gives the greatest lane. */

/* With x86's own type, whose lanes have 64 bits, gcc copies every sum in every turn of a loop. */
#if defined(__GNUC__)
#define PP_INTS_LIKE(type) int32_t __attribute__((vector_size(sizeof(type))))
#else
#define PP_INTS_LIKE(type) type
#endif

#if PP_LANES == 16
#include "quads_avx512.h"
#elif PP_LANES == 8
#include "quads_avx2.h"
#elif PP_LANES == 1
#include "quads_portable.h"
#elif defined(__aarch64__)
#include "quads_neon.h"
#elif defined(__wasm_simd128__)
#include "quads_wasm.h"
#else
#include "quads_sse2.h"
#endif

PP_INLINE pp_ints pp_load_quads(const int8_t *p) {
    pp_ints quads;
    memcpy(&quads, p, sizeof quads);
    return quads;
}

PP_INLINE pp_ints pp_splat_quad(const uint8_t *p) {
    int32_t quad;
    memcpy(&quad, p, sizeof quad);
    return pp_splat_int(quad);
}
