#pragma once
#include "vector.h"

/* As integers.h, in 64 bits. */
PP_INLINE int64_t pp_long_add(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
PP_INLINE int64_t pp_long_sub(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }
PP_INLINE int64_t pp_long_mul(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
PP_INLINE int64_t pp_long_div(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? pp_long_sub(0, a) : a / b; }
PP_INLINE int64_t pp_long_mod(int64_t a, int64_t b) {
    const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
PP_INLINE int64_t pp_long_maximum(int64_t a, int64_t b) { return a > b ? a : b; }
PP_INLINE int64_t pp_long_minimum(int64_t a, int64_t b) { return a < b ? a : b; }
PP_INLINE uint8_t pp_long_less(int64_t a, int64_t b) { return a < b; }
PP_INLINE uint8_t pp_long_less_equal(int64_t a, int64_t b) { return a <= b; }
PP_INLINE uint8_t pp_long_equal(int64_t a, int64_t b) { return a == b; }

PP_INLINE int64_t pp_long_truncate(float x) {
    if (fabsf(x) < 9223372036854775808.0f) return (int64_t)x;
    return x > 0.0f ? INT64_MAX : x < 0.0f ? INT64_MIN : 0;
}
