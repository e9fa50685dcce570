#pragma once
#include "product.h"

/* One row times a matrix. Everything is inlined, so that each layer is compiled for its own sizes. */
#define PP_GEMV_WIDTH (PP_GEMV_VECTORS * PP_LANES)

PP_INLINE void pp_gemv_add_row(pp_vec *sums, float x, const float *row, int width) {
    PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++)
        if (j * PP_LANES < width)
            sums[j] = pp_fma(pp_splat(x), pp_load_upto(row + j * PP_LANES, width - j * PP_LANES), sums[j]);
}

/* `width` columns, summed in registers over `depth` rows: those listed in `live`, or the first ones. */
PP_INLINE void pp_gemv_tile(float *y, const float *x, const int32_t *live, int depth, const float *b, int b_stride,
                            int width, const float *bias, int activation, int prefetch) {
    /* A narrow tile has too few sums to hide the latency of an addition, so odd rows get their own. */
    const int split = width <= 4 * PP_LANES;
    pp_vec even[PP_GEMV_VECTORS], odd[PP_GEMV_VECTORS];
    int i = 0;
    PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++) {
        even[j] = odd[j] = pp_splat(0.0f);
        if (bias && j * PP_LANES < width) even[j] = pp_load_upto(bias + j * PP_LANES, width - j * PP_LANES);
    }
    for (; i + split < depth; i += 1 + split) {
        PP_UNROLL for (int way = 0; way < 2; way++) {
            if (way > split) break;
            const ptrdiff_t k = live ? live[i + way] : i + way;
            const ptrdiff_t later = live ? live[i + way + prefetch] : k + prefetch;
            PP_UNROLL for (int line = 0; line < PP_PANEL; line += 16)
                if (prefetch && line < width) pp_prefetch(b, later * b_stride + line);
            pp_gemv_add_row(way ? odd : even, x[k], b + k * b_stride, width);
        }
    }
    if (split && depth % 2) {
        const ptrdiff_t k = live ? live[depth - 1] : depth - 1;
        pp_gemv_add_row(even, x[k], b + k * b_stride, width);
    }
    PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++) {
        const pp_vec sum = split ? pp_add(even[j], odd[j]) : even[j];
        if (j * PP_LANES < width)
            pp_store_upto(y + j * PP_LANES, activation == PP_RELU ? pp_relu(sum) : sum, width - j * PP_LANES);
    }
}

/* Lists the rows whose input is not zero, and then `spare` more entries for the prefetch to look at. */
PP_INLINE int pp_find_live(int32_t *live, const float *x, int depth, int spare) {
    int count = 0;
    for (int k = 0; k < depth; k++) {
        uint32_t bits;
        memcpy(&bits, x + k, sizeof bits);
        live[count] = k;
        count += bits != 0;
    }
    for (int i = 0; i < spare; i++) live[count + i] = depth + i;
    return count;
}

/* With `live`, room for depth + prefetch numbers, the rows of b whose input is zero are never read.
 * `prefetch` is how many rows ahead to ask for, when b is too large to stay in the first cache. */
PP_INLINE void pp_gemv(float *y, const float *x, int depth, const float *b, int b_stride, int columns,
                       const float *bias, int activation, int32_t *live, int prefetch) {
    const int rows = live ? pp_find_live(live, x, depth, prefetch) : depth;
    const int rest = columns % PP_GEMV_WIDTH, whole = columns - rest;
    for (int n = 0; n < whole; n += PP_GEMV_WIDTH)
        pp_gemv_tile(y + n, x, live, rows, b + pp_column_start(b_stride, depth, n), pp_row_stride(b_stride, columns, n),
                     PP_GEMV_WIDTH, bias ? bias + n : NULL, activation, prefetch);
    if (rest)
        pp_gemv_tile(y + whole, x, live, rows, b + pp_column_start(b_stride, depth, whole),
                     pp_row_stride(b_stride, columns, whole), rest, bias ? bias + whole : NULL, activation, prefetch);
    if (activation != PP_RELU) pp_activate(y, columns, activation);
}
