#pragma once
#include "product.h"

/* Many rows times a matrix. Both axes of `a` may be split into three, each with its own stride. So a convolution is a
 * product whose rows are (image, y, x) and whose depth is (window y, window x, channel), with no copy of the image,
 * and a transposed `a` is only another choice of strides. */
typedef struct {
    int count, stride;
} pp_axis;

typedef struct {
    pp_axis rows[3], depth[3];
    int columns, b_stride, y_stride, activation;
} pp_product;

#define PP_GEMM_ROWS 6

/* A block of y, `height` by `vectors`, summed in registers. Only `rows` rows of it are stored, and if `lanes` is less
 * than a whole vector, only that many columns. */
PP_INLINE void pp_gemm_tile(float *y, const float *const *a, const float *b, ptrdiff_t b_stride, const float *bias,
                            const pp_product *p, int rows, int height, int vectors, int partial, int lanes) {
    const ptrdiff_t step = p->depth[2].stride;
    pp_vec sums[PP_GEMM_ROWS][PP_GEMM_VECTORS];
    ptrdiff_t at = 0;
    PP_UNROLL for (int j = 0; j < PP_GEMM_VECTORS; j++) {
        pp_vec first = pp_splat(0.0f);
        if (bias && j < vectors) first = partial ? pp_load_some(bias, lanes) : pp_load(bias + j * PP_LANES);
        PP_UNROLL for (int r = 0; r < PP_GEMM_ROWS; r++) sums[r][j] = first;
    }
    for (int outer = 0; outer < p->depth[0].count; outer++) {
        for (int middle = 0; middle < p->depth[1].count; middle++) {
            ptrdiff_t k = outer * p->depth[0].stride + middle * p->depth[1].stride;
            const ptrdiff_t end = k + p->depth[2].count * step;
            do {
                pp_vec w[PP_GEMM_VECTORS];
                PP_UNROLL for (int j = 0; j < PP_GEMM_VECTORS; j++) {
                    if (j < vectors && j * PP_LANES % 16 == 0) pp_prefetch(b + at, 8 * b_stride + j * PP_LANES);
                    w[j] = j >= vectors ? w[0] : partial ? pp_load_some(b + at, lanes) : pp_load(b + at + j * PP_LANES);
                }
                PP_UNROLL for (int r = 0; r < PP_GEMM_ROWS; r++) {
                    PP_UNROLL for (int j = 0; j < PP_GEMM_VECTORS; j++)
                        if (r < height && j < vectors) sums[r][j] = pp_fma(pp_splat(a[r][k]), w[j], sums[r][j]);
                }
                at += b_stride;
                k += step;
            } while (k != end);
        }
    }
    const pp_vec floor = pp_splat(p->activation == PP_RELU ? 0.0f : -INFINITY);
    const int y_stride = p->y_stride;
    PP_UNROLL for (int r = 0; r < PP_GEMM_ROWS; r++) {
        if (r >= height || r >= rows) break;
        PP_UNROLL for (int j = 0; j < PP_GEMM_VECTORS; j++) {
            if (j >= vectors) break;
            if (partial) pp_store_some(y + r * y_stride, pp_above(floor, sums[r][j]), lanes);
            else pp_store(y + r * y_stride + j * PP_LANES, pp_above(floor, sums[r][j]));
        }
    }
}

/* Up to PP_GEMM_ROWS rows times one panel. */
PP_OUTLINE void pp_gemm_block(float *y, const float *const *a, int rows, const float *b, int b_stride, int width,
                              const float *bias, const pp_product *p) {
    for (int n = 0; n < width;) {
        const float *offset = bias ? bias + n : NULL;
        const int left = width - n;
        if (left >= PP_GEMM_VECTORS * PP_LANES) {
            if (rows > 4) pp_gemm_tile(y + n, a, b + n, b_stride, offset, p, rows, 6, PP_GEMM_VECTORS, 0, 0);
            else pp_gemm_tile(y + n, a, b + n, b_stride, offset, p, rows, 4, PP_GEMM_VECTORS, 0, 0);
            n += PP_GEMM_VECTORS * PP_LANES;
        } else if (PP_GEMM_VECTORS > 2 && left >= 2 * PP_LANES) {
            pp_gemm_tile(y + n, a, b + n, b_stride, offset, p, rows, 6, 2, 0, 0);
            n += 2 * PP_LANES;
        } else if (left >= PP_LANES) {
            pp_gemm_tile(y + n, a, b + n, b_stride, offset, p, rows, 6, 1, 0, 0);
            n += PP_LANES;
        } else {
            pp_gemm_tile(y + n, a, b + n, b_stride, offset, p, rows, 6, 1, 1, left);
            n += left;
        }
    }
    if (p->activation > PP_RELU)
        for (int r = 0; r < rows; r++) pp_activate(y + r * p->y_stride, width, p->activation);
}

PP_OUTLINE void pp_gemm(float *y, const float *a, const float *b, const float *bias, const pp_product *p) {
    const int rows = p->rows[0].count * p->rows[1].count * p->rows[2].count;
    const int depth = p->depth[0].count * p->depth[1].count * p->depth[2].count;
    const int packed = p->b_stride == PP_PACKED;
    for (int n = 0; n < p->columns; n += PP_PANEL) {
        const int width = pp_least(PP_PANEL, p->columns - n);
        int outer = 0, middle = 0, inner = 0;
        for (int m = 0, count; m < rows; m += count) {
            const float *starts[PP_GEMM_ROWS];
            count = rows - m == 7 || rows - m == 8 ? 4 : pp_least(PP_GEMM_ROWS, rows - m);
            for (int r = 0; r < count; r++) {
                starts[r] = a + outer * p->rows[0].stride + middle * p->rows[1].stride + inner * p->rows[2].stride;
                if (++inner == p->rows[2].count) inner = 0, middle++;
                if (middle == p->rows[1].count) middle = 0, outer++;
            }
            for (int r = count; r < PP_GEMM_ROWS; r++) starts[r] = a; /* computed, but not stored */
            pp_gemm_block(y + m * p->y_stride + n, starts, count, b + (packed ? n * depth : n),
                          packed ? width : p->b_stride, width, bias ? bias + n : NULL, p);
        }
    }
}
