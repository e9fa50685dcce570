#pragma once
#include "quads.h"

/* Added to a number near zero, this rounds it, and leaves it in a float's lowest bits. */
#define PP_ROUNDER 12582912.0f

/* Rounds `count` floats to bytes, such that x = range[0] * byte + range[1], and zero is exact. It may write up to a
 * vector's worth of further bytes. NaN or infinity anywhere makes the range NaN. */
PP_INLINE void pp_quantize(uint8_t *bytes, float *range, const float *x, int count, int is_never_negative) {
    const int whole = count - count % (2 * PP_LANES);
    pp_vec high = pp_splat(0.0f), low = high, total = high;
    for (int i = 0; i < whole; i += 2 * PP_LANES) {
        const pp_vec first = pp_load(x + i), second = pp_load(x + i + PP_LANES);
        high = pp_above(high, pp_above(first, second));
        low = pp_below(low, pp_below(first, second));
        total = pp_add(total, pp_add(first, second));
    }
    for (int i = whole; i < count; i += PP_LANES) {
        const pp_vec last = pp_load_upto(x + i, count - i);
        high = pp_above(high, last), low = pp_below(low, last), total = pp_add(total, last);
    }
    const float depth = is_never_negative ? 0.0f : pp_highest(pp_sub(pp_splat(0.0f), low));
    const float span = pp_highest(high) + depth + 1e-30f, steps_per_unit = 254.0f / span;
    /* Rounded up, so that the lowest number cannot fall below the lowest byte. */
    const float zero = (depth * steps_per_unit + 0.49f) + (PP_ROUNDER - PP_INPUT_SHIFT);
    PP_PAIRS for (int i = 0; i < count; i += PP_LANES)
        pp_store_low_bytes(bytes + i, pp_fma(pp_load_upto(x + i, count - i), pp_splat(steps_per_unit), pp_splat(zero)));
    range[0] = span * (1.0f / 254.0f) + 0.0f * pp_total(total);
    range[1] = (PP_ROUNDER - zero) * range[0];
}
