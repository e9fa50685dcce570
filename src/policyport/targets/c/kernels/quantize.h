#pragma once
#include "quads.h"

/* Added to a number near zero, this rounds it, and leaves it in a float's lowest bits. */
#define PP_ROUNDER 12582912.0f

/* A row's range is these numbers: x = PP_STEP * byte + PP_LOWEST, and the same the other way round. */
enum { PP_STEP, PP_LOWEST, PP_STEPS_PER_UNIT, PP_ZERO, PP_RANGE_SIZE };

/* A wide input is two planes of 7 bits: its steps, and then what those leave, in PP_FINE_STEPS to a step. */
#define PP_FINE_STEPS 126.0f

/* Zero is exact in the range. NaN or infinity anywhere makes it NaN. */
PP_INLINE void pp_find_range(float *range, const float *x, int count, float steps, int is_never_negative) {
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
    const float span = pp_highest(high) + depth + 1e-30f;
    range[PP_STEPS_PER_UNIT] = steps / span;
    /* Rounded up, so that the lowest number cannot fall below the lowest byte. */
    range[PP_ZERO] = (depth * range[PP_STEPS_PER_UNIT] + 0.49f) + (PP_ROUNDER - PP_INPUT_SHIFT);
    range[PP_STEP] = span * (1.0f / steps) + 0.0f * pp_total(total);
    range[PP_LOWEST] = (PP_ROUNDER - range[PP_ZERO]) * range[PP_STEP];
}

/* Rounds each row of `count` floats to bytes, in rows that lie `stride` apart, plane after plane. It may write up to a
 * vector's worth of further bytes in each. All ranges are found first, so that no row waits for its division. */
PP_INLINE void pp_quantize(uint8_t *bytes, float *ranges, const float *x, int rows, int count, int stride, int planes,
                           int is_never_negative) {
    const float steps = planes == 1 ? 254.0f : PP_FINE_STEPS, middle = PP_FINE_STEPS / 2 - PP_INPUT_SHIFT;
    for (ptrdiff_t r = 0; r < rows; r++)
        pp_find_range(ranges + r * PP_RANGE_SIZE, x + r * count, count, steps, is_never_negative);
    for (int r = 0; r < rows; r++, bytes += stride, ranges += PP_RANGE_SIZE, x += count) {
        const pp_vec steps_per_unit = pp_splat(ranges[PP_STEPS_PER_UNIT]), zero = pp_splat(ranges[PP_ZERO]);
        if (planes == 1) {
            PP_PAIRS for (int i = 0; i < count; i += PP_LANES)
                pp_store_low_bytes(bytes + i, pp_fma(pp_load_upto(x + i, count - i), steps_per_unit, zero));
            continue;
        }
        for (int i = 0; i < count; i += PP_LANES) {
            const pp_vec exact = pp_mul(pp_load_upto(x + i, count - i), steps_per_unit), whole = pp_round(exact);
            const pp_vec rest = pp_fma(pp_sub(exact, whole), pp_splat(PP_FINE_STEPS), pp_splat(PP_ROUNDER + middle));
            pp_store_low_bytes(bytes + i, pp_add(whole, zero));
            pp_store_low_bytes(bytes + (ptrdiff_t)rows * stride + i, rest);
        }
        ranges[PP_LOWEST] -= ranges[PP_STEP] * (middle / PP_FINE_STEPS);
    }
}
