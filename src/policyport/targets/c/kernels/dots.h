#pragma once
#include "product.h"

/* One row times a matrix that lies column by column, `b_stride` apart: a dot product for each output. */
typedef struct {
    int depth, columns, b_type, b_stride, activation;
} pp_columns;

PP_INLINE void pp_dots_tile(float *y, const float *x, const void *b, const float *bias, const pp_columns *p, int n,
                            int count) {
    const int rest = p->depth % PP_LANES, whole = p->depth - rest;
    pp_vec sums[8];
    b = (const char *)b + (ptrdiff_t)n * p->b_stride * p->b_type;
    PP_UNROLL for (int j = 0; j < 8; j++) sums[j] = pp_splat(0.0f);
    for (int k = 0; k < whole; k += PP_LANES) {
        PP_UNROLL for (int j = 0; j < 8; j++) {
            if (j >= count) break;
            sums[j] = pp_fma(pp_load(x + k), pp_load_weights(b, p->b_type, j * p->b_stride + k, PP_LANES), sums[j]);
        }
    }
    PP_UNROLL for (int j = 0; j < 8; j++) {
        if (j >= count) break;
        if (rest) {
            const pp_vec last = pp_load_weights(b, p->b_type, j * p->b_stride + whole, rest);
            sums[j] = pp_fma(pp_load_some(x + whole, rest), last, sums[j]);
        }
        const float sum = pp_total(sums[j]) + (bias ? bias[n + j] : 0.0f);
        y[n + j] = p->activation == PP_RELU && sum < 0.0f ? 0.0f : sum;
    }
}

PP_INLINE void pp_dots(float *y, const float *x, const void *b, const float *bias, pp_part part, const pp_columns *p) {
    const int rest = p->columns % 8, whole = p->columns - rest;
    const pp_block own = pp_block_of(part, 1, 1, p->columns);
    for (int n = own.first_column; n < pp_least(own.end_column, whole); n += 8) pp_dots_tile(y, x, b, bias, p, n, 8);
    if (rest && own.end_column > whole) pp_dots_tile(y, x, b, bias, p, whole, rest);
    pp_activate_block(y, 0, own, p->activation);
}
