#pragma once
#include "exp.h"
#include "rows.h"
#include "shares.h"

/* Three passes over all rows, so that no row waits for its own maximum or sum. */
PP_INLINE void pp_softmax_rows(float *y, const float *x, int rows, int count) {
    for (int at = 0; at < rows * count; at += count) {
        const pp_vec largest = pp_splat(pp_row_max(x + at, count));
        for (int i = 0; i < count; i += PP_LANES)
            pp_store_upto(y + at + i, pp_sub(pp_load_upto(x + at + i, count - i), largest), count - i);
    }
    for (int i = 0; i < rows * count; i += PP_LANES)
        pp_store_upto(y + i, pp_exp(pp_load_upto(y + i, rows * count - i)), rows * count - i);
    for (int at = 0; at < rows * count; at += count) {
        const pp_vec total = pp_splat(pp_row_sum(y + at, count));
        for (int i = 0; i < count; i += PP_LANES)
            pp_store_upto(y + at + i, pp_div(pp_load_upto(y + at + i, count - i), total), count - i);
    }
}

/* 2^32 e^x for x <= 0, which is zero or a normal number, and so needs fewer steps than pp_exp. */
PP_INLINE pp_vec pp_raised_exp(pp_vec x) {
    const pp_vec t = pp_above(pp_splat(-105.0f), x), n = pp_octaves(t), scale = pp_two_to(pp_add(n, pp_splat(32.0f)));
    const pp_vec p = pp_small_expm1(pp_fma(n, pp_splat(2.12194440e-4f), pp_fma(n, pp_splat(-0.693359375f), t)));
    return pp_select(pp_lt(x, pp_splat(-104.0f)), pp_splat(0.0f), pp_fma(p, scale, scale));
}

/* The same for rows of several vectors, as attention has. The last vector of each may overlap the one before. */
PP_INLINE void pp_softmax_long_rows(float *y, const float *x, int rows, int count) {
    const int last = count - PP_LANES;
    for (int at = 0; at < rows * count; at += count) {
        pp_vec high = pp_load(x + at + last);
        for (int i = 0; i < last; i += PP_LANES) high = pp_above(high, pp_load(x + at + i));
        pp_store(y + at, high);
    }
    for (int at = 0; at < rows * count; at += count) {
        const pp_vec largest = pp_splat(pp_row_max(y + at, PP_LANES));
        for (int i = 0; i < last; i += PP_LANES) pp_store(y + at + i, pp_raised_exp(pp_sub(pp_load(x + at + i), largest)));
        pp_store(y + at + last, pp_raised_exp(pp_sub(pp_load(x + at + last), largest)));
    }
    for (int at = 0; at < rows * count; at += count) {
        const pp_vec share = pp_splat(1.0f / pp_row_sum(y + at, count)), end = pp_load(y + at + last);
        for (int i = 0; i < last; i += PP_LANES) pp_store(y + at + i, pp_mul(pp_load(y + at + i), share));
        pp_store(y + at + last, pp_mul(end, share));
    }
}

/* A few rows at a time, which stay in the cache between the passes. */
PP_INLINE void pp_softmax(float *y, const float *x, int rows, int count, pp_part part) {
    const int unit = 2048 / count + 1, end = pp_part_end(part, rows, 1);
    for (int row = pp_part_start(part, rows, 1); row < end; row += unit) {
        if (count >= 64) pp_softmax_long_rows(y + row * count, x + row * count, pp_least(unit, end - row), count);
        else pp_softmax_rows(y + row * count, x + row * count, pp_least(unit, end - row), count);
    }
}
