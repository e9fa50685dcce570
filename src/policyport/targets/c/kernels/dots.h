#pragma once
#include "product.h"

/* One row times a matrix that lies column by column, `b_stride` apart: a dot product for each output. */
PP_INLINE void pp_dots_tile(float *y, const float *x, int depth, const float *b, int b_stride, int count,
                            const float *bias, int activation) {
    const int rest = depth % PP_LANES, whole = depth - rest;
    pp_vec sums[8];
    PP_UNROLL for (int j = 0; j < 8; j++) sums[j] = pp_splat(0.0f);
    for (int k = 0; k < whole; k += PP_LANES) {
        PP_UNROLL for (int j = 0; j < 8; j++)
            if (j < count) sums[j] = pp_fma(pp_load(x + k), pp_load(b + j * b_stride + k), sums[j]);
    }
    PP_UNROLL for (int j = 0; j < 8; j++) {
        if (j >= count) break;
        if (rest) sums[j] = pp_fma(pp_load_some(x + whole, rest), pp_load_some(b + j * b_stride + whole, rest), sums[j]);
        const float sum = pp_total(sums[j]) + (bias ? bias[j] : 0.0f);
        y[j] = activation == PP_RELU && sum < 0.0f ? 0.0f : sum;
    }
}

PP_INLINE void pp_dots(float *y, const float *x, int depth, const float *b, int b_stride, int columns,
                       const float *bias, int activation) {
    const int rest = columns % 8, whole = columns - rest;
    for (int n = 0; n < whole; n += 8)
        pp_dots_tile(y + n, x, depth, b + n * b_stride, b_stride, 8, bias ? bias + n : NULL, activation);
    if (rest)
        pp_dots_tile(y + whole, x, depth, b + whole * b_stride, b_stride, rest, bias ? bias + whole : NULL, activation);
    if (activation != PP_RELU) pp_activate(y, columns, activation);
}
