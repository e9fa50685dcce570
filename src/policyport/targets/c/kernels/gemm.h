#pragma once
#include "axes.h"
#include "product.h"

/* Many rows times a matrix. */
typedef struct {
    pp_axis rows[3], depth[3];
    int columns, b_type, b_stride, y_stride, activation;
} pp_product;

#ifndef PP_GEMM_ROWS
#define PP_GEMM_ROWS 6
#endif
#define PP_GEMM_WIDTH (PP_GEMM_VECTORS * PP_LANES)

/* Adds one step along the depth to the sums: a column of `a` times a row of `b`. */
PP_INLINE void pp_gemm_add(pp_vec (*sums)[PP_GEMM_VECTORS], const float *const *a, ptrdiff_t k, const void *b,
                           int b_type, ptrdiff_t row, int height, int width) {
    pp_vec weights[PP_GEMM_VECTORS];
    PP_UNROLL for (int j = 0; j < PP_GEMM_VECTORS; j++)
        weights[j] = j * PP_LANES < width ? pp_load_weights(b, b_type, row + j * PP_LANES, width - j * PP_LANES)
                                          : pp_splat(0.0f);
    PP_UNROLL for (int r = 0; r < PP_GEMM_ROWS; r++) {
        PP_UNROLL for (int j = 0; j < PP_GEMM_VECTORS; j++)
            if (r < height && j * PP_LANES < width) sums[r][j] = pp_fma(pp_splat(a[r][k]), weights[j], sums[r][j]);
    }
}

/* With few rows and large weights, a panel's first tiles would wait for memory. So each tile asks for a share of the
 * next panel. This gives the weights that it asks for in one step along the depth, or 0. */
PP_INLINE int pp_read_ahead(const pp_product *p) {
    const int blocks = (pp_count(p->rows) + PP_GEMM_ROWS - 1) / PP_GEMM_ROWS;
    const int pays = p->b_stride == PP_PACKED && pp_count(p->rows) <= 192 && pp_count(p->depth) * p->columns > 1 << 18;
    return pays ? (PP_GEMM_WIDTH + blocks - 1) / blocks : 0;
}

/* `height` rows of y from row m, in `width` columns from column n, summed in registers. */
PP_INLINE void pp_gemm_tile(float *y, const float *const *a, const void *b, const float *bias, const pp_product *p,
                            int m, int n, int height, int width) {
    const int depth = pp_count(p->depth), stride = pp_row_stride(p->b_stride, p->columns, n);
    pp_vec sums[PP_GEMM_ROWS][PP_GEMM_VECTORS];
    const int earlier_tiles = (m / PP_GEMM_ROWS * PP_PANEL + n % PP_PANEL) / PP_GEMM_WIDTH, share = pp_read_ahead(p);
    ptrdiff_t at = pp_column_start(p->b_stride, depth, n);
    ptrdiff_t ahead = (ptrdiff_t)depth * ((n & -PP_PANEL) + PP_PANEL + earlier_tiles * share);
    PP_UNROLL for (int j = 0; j < PP_GEMM_VECTORS; j++) {
        pp_vec first = pp_splat(0.0f);
        if (bias && j * PP_LANES < width) first = pp_load_upto(bias + n + j * PP_LANES, width - j * PP_LANES);
        PP_UNROLL for (int r = 0; r < PP_GEMM_ROWS; r++) sums[r][j] = first;
    }
    for (ptrdiff_t outer = 0; outer < p->depth[0].count; outer++) {
        for (ptrdiff_t middle = 0; middle < p->depth[1].count; middle++) {
            const ptrdiff_t start = outer * p->depth[0].stride + middle * p->depth[1].stride;
            PP_PAIRS for (ptrdiff_t inner = 0; inner < p->depth[2].count; inner++, at += stride, ahead += share) {
                pp_prefetch(b, p->b_type, ahead, share);
                if (depth * p->columns > 4096) pp_prefetch(b, p->b_type, at + 8 * stride, width);
                pp_gemm_add(sums, a, start + inner * p->depth[2].stride, b, p->b_type, at, height, width);
            }
        }
    }
    PP_UNROLL for (int r = 0; r < PP_GEMM_ROWS; r++) {
        PP_UNROLL for (int j = 0; j < PP_GEMM_VECTORS; j++) {
            if (r >= height || j * PP_LANES >= width) continue;
            const pp_vec result = p->activation == PP_RELU ? pp_relu(sums[r][j]) : sums[r][j];
            pp_store_upto(y + r * p->y_stride + n + j * PP_LANES, result, width - j * PP_LANES);
        }
    }
}

/* `height` rows from row m, times the panel that starts at column `first`. */
PP_INLINE void pp_gemm_block(float *y, const float *a, const void *b, const float *bias, const pp_product *p, int m,
                             int first, int height) {
    const int rest = p->columns % PP_GEMM_WIDTH, whole = p->columns - rest;
    const float *rows[PP_GEMM_ROWS];
    PP_UNROLL for (int r = 0; r < PP_GEMM_ROWS; r++) rows[r] = r < height ? a + pp_offset(p->rows, m + r) : a;
    y += m * p->y_stride;
    for (int n = first; n < pp_least(first + PP_PANEL, whole); n += PP_GEMM_WIDTH)
        pp_gemm_tile(y, rows, b, bias, p, m, n, height, PP_GEMM_WIDTH);
    if (rest && first + PP_PANEL > whole) pp_gemm_tile(y, rows, b, bias, p, m, whole, height, rest);
}

/* Inlined into one function for each shape, in which `p` is a constant. */
PP_INLINE void pp_gemm(float *y, const float *a, const void *b, const float *bias, pp_part part, const pp_product *p) {
    const int rest = pp_count(p->rows) % PP_GEMM_ROWS, whole = pp_count(p->rows) - rest;
    const pp_block own = pp_block_of(part, pp_count(p->rows), PP_GEMM_ROWS, p->columns);
    for (int first = own.first_column; first < own.end_column; first += PP_PANEL) {
        for (int m = own.first_row; m < pp_least(own.end_row, whole); m += PP_GEMM_ROWS)
            pp_gemm_block(y, a, b, bias, p, m, first, PP_GEMM_ROWS);
        if (rest && own.end_row > whole) pp_gemm_block(y, a, b, bias, p, whole, first, rest);
    }
    pp_activate_block(y, p->y_stride, own, p->activation);
}
