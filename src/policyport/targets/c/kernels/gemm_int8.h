#pragma once
#include "axes.h"
#include "product.h"
#include "quantize.h"

/* Rows of bytes from pp_quantize, times int8 weights.
 *
 * The weights lie in strips of PP_STRIP columns. A strip holds a quad of each of its columns, then their next quads,
 * and so on along the depth, whose last axis therefore counts quads. `channels` holds each column's scale, and then
 * the sum of its weights. All of these are filled up with zeros to whole quads and strips. */
#define PP_STRIP 16

typedef struct {
    pp_axis rows[3], depth[3];
    int rows_per_range; /* one, or all of an image's */
    int planes, plane_stride;
    int columns, activation;
} pp_int8_product;

#define PP_INT8_ROWS 4 /* of bytes in a tile, which are half as many of y if there are two planes */

/* `height` rows of y from row m, in `width` columns from column n, summed in registers. */
PP_INLINE void pp_int8_tile(float *y, const uint8_t *a, const float *ranges, const int8_t *b, const float *channels,
                            const float *bias, const pp_int8_product *p, int m, int height, int n, int width) {
    const int filled = (p->columns + PP_STRIP - 1) / PP_STRIP * PP_STRIP;
    const ptrdiff_t strip = (ptrdiff_t)pp_count(p->depth) * 4 * PP_STRIP;
    const uint8_t *rows[PP_INT8_ROWS];
    pp_ints sums[PP_INT8_ROWS][PP_GEMV_VECTORS];
    PP_UNROLL for (int r = 0; r < PP_INT8_ROWS; r++) {
        rows[r] = r / p->planes < height ? a + pp_offset(p->rows, m + r / p->planes) + r % p->planes * p->plane_stride : a;
        PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++) sums[r][j] = pp_splat_int(0);
    }
    b += n / PP_STRIP * strip + n % PP_STRIP * 4;
    for (ptrdiff_t outer = 0; outer < p->depth[0].count; outer++) {
        for (ptrdiff_t middle = 0; middle < p->depth[1].count; middle++) {
            const ptrdiff_t start = outer * p->depth[0].stride + middle * p->depth[1].stride;
            for (ptrdiff_t quad = 0; quad < p->depth[2].count; quad++, b += 4 * PP_STRIP) {
                PP_UNROLL for (int r = 0; r < PP_INT8_ROWS; r++) {
                    PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++) {
                        if (r / p->planes >= height || j * PP_LANES >= width) continue;
                        const int8_t *const w = b + j * PP_LANES / PP_STRIP * strip + j * PP_LANES % PP_STRIP * 4;
                        const pp_ints x = pp_splat_quad(rows[r] + start + quad * p->depth[2].stride);
                        sums[r][j] = pp_dot(sums[r][j], x, pp_load_quads(w));
                    }
                }
            }
        }
    }
    PP_UNROLL for (int r = 0; r < PP_INT8_ROWS; r++) {
        PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++) {
            if (r >= height || r >= PP_INT8_ROWS / p->planes || j * PP_LANES >= width) continue;
            const float *const range = ranges + (m + r) / p->rows_per_range * PP_RANGE_SIZE;
            const int column = n + j * PP_LANES, count = width - j * PP_LANES;
            pp_vec sum = pp_mul(pp_splat(range[PP_LOWEST]), pp_load(channels + filled + column));
            pp_vec steps = pp_to_floats(sums[r * p->planes][j]);
            if (p->planes == 2) steps = pp_fma(pp_to_floats(sums[2 * r + 1][j]), pp_splat(1 / PP_FINE_STEPS), steps);
            sum = pp_fma(pp_splat(range[PP_STEP]), steps, sum);
            sum = pp_fma(sum, pp_load(channels + column), bias ? pp_load_upto(bias + column, count) : pp_splat(0.0f));
            pp_store_upto(y + (m + r) * p->columns + column, p->activation == PP_RELU ? pp_relu(sum) : sum, count);
        }
    }
}

PP_INLINE void pp_int8_columns(float *y, const uint8_t *a, const float *ranges, const int8_t *b, const float *channels,
                               const float *bias, const pp_int8_product *p, pp_block own, int n, int width) {
    const int height = PP_INT8_ROWS / p->planes, rest = pp_count(p->rows) % height, whole = pp_count(p->rows) - rest;
    for (int m = own.first_row; m < pp_least(own.end_row, whole); m += height)
        pp_int8_tile(y, a, ranges, b, channels, bias, p, m, height, n, width);
    if (rest && own.end_row > whole) pp_int8_tile(y, a, ranges, b, channels, bias, p, whole, rest, n, width);
}

/* Inlined into one function for each shape, in which `p` is a constant. */
PP_INLINE void pp_gemm_int8(float *y, const uint8_t *a, const float *ranges, const int8_t *b, const float *channels,
                            const float *bias, pp_part part, const pp_int8_product *p) {
    const int width = PP_LANES * (pp_count(p->rows) == 1 ? PP_GEMV_VECTORS / p->planes : PP_GEMM_VECTORS);
    const int rest = p->columns % width, whole = p->columns - rest;
    const pp_block own = pp_block_of(part, pp_count(p->rows), PP_INT8_ROWS / p->planes, p->columns);
    for (int n = own.first_column; n < pp_least(own.end_column, whole); n += width)
        pp_int8_columns(y, a, ranges, b, channels, bias, p, own, n, width);
    if (rest && own.end_column > whole) pp_int8_columns(y, a, ranges, b, channels, bias, p, own, whole, rest);
    pp_activate_block(y, p->columns, own, p->activation);
}
