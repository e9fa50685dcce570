#pragma once
#include "vector.h"

/* Integer arithmetic that is defined for every input: it wraps around, and dividing by zero gives zero. */
PP_INLINE int32_t pp_int_add(int32_t a, int32_t b) { return (int32_t)((uint32_t)a + (uint32_t)b); }
PP_INLINE int32_t pp_int_sub(int32_t a, int32_t b) { return (int32_t)((uint32_t)a - (uint32_t)b); }
PP_INLINE int32_t pp_int_mul(int32_t a, int32_t b) { return (int32_t)((uint32_t)a * (uint32_t)b); }
PP_INLINE int32_t pp_int_div(int32_t a, int32_t b) { return b == 0 ? 0 : b == -1 ? pp_int_sub(0, a) : a / b; }
PP_INLINE int32_t pp_int_mod(int32_t a, int32_t b) {
    const int32_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
PP_INLINE int32_t pp_int_maximum(int32_t a, int32_t b) { return a > b ? a : b; }
PP_INLINE int32_t pp_int_minimum(int32_t a, int32_t b) { return a < b ? a : b; }
PP_INLINE uint8_t pp_int_less(int32_t a, int32_t b) { return a < b; }
PP_INLINE uint8_t pp_int_less_equal(int32_t a, int32_t b) { return a <= b; }
PP_INLINE uint8_t pp_int_equal(int32_t a, int32_t b) { return a == b; }

/* Towards zero. Numbers out of range give the nearest integer, and NaN gives zero. */
PP_INLINE int32_t pp_int_truncate(float x) {
    if (fabsf(x) < 2147483648.0f) return (int32_t)x;
    return x > 0.0f ? INT32_MAX : x < 0.0f ? INT32_MIN : 0;
}

/* Every index that depends on an input passes through here. */
PP_INLINE int32_t pp_within(int32_t index, int32_t count) { return index < 0 ? 0 : index >= count ? count - 1 : index; }
