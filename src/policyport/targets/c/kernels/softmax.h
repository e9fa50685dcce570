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

/* A few rows at a time, which stay in the cache between the passes. */
PP_INLINE void pp_softmax(float *y, const float *x, int rows, int count, pp_part part) {
    const int unit = 4096 / count + 1, end = pp_part_end(part, rows, 1);
    for (int row = pp_part_start(part, rows, 1); row < end; row += unit)
        pp_softmax_rows(y + row * count, x + row * count, pp_least(unit, end - row), count);
}
