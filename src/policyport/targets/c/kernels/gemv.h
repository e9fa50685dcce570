#pragma once
#include "product.h"

/* One row times a matrix. */
typedef struct {
    int depth, columns, b_type, b_stride, activation;
    int prefetch;   /* how many rows ahead to ask for, when b is too large to stay in the first cache */
    int skip_zeros; /* whether to leave the rows of b whose input is zero unread */
} pp_layer;

#define PP_GEMV_WIDTH (PP_GEMV_VECTORS * PP_LANES)

PP_INLINE void pp_gemv_add_row(pp_vec *sums, float x, const void *b, int b_type, ptrdiff_t row, int width) {
    PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++)
        if (j * PP_LANES < width)
            sums[j] = pp_fma(pp_splat(x), pp_load_weights(b, b_type, row + j * PP_LANES, width - j * PP_LANES), sums[j]);
}

/* `width` columns from column n, summed in registers over `rows` rows: the first ones, or those listed in `live`. */
PP_INLINE void pp_gemv_tile(float *y, const float *x, const void *b, const float *bias, const pp_layer *p,
                            const int32_t *live, int rows, int n, int width) {
    const ptrdiff_t stride = pp_row_stride(p->b_stride, p->columns, n);
    /* A narrow tile has too few sums to hide the latency of an addition, so odd rows get their own. */
    const int split = width <= 4 * PP_LANES;
    pp_vec even[PP_GEMV_VECTORS], odd[PP_GEMV_VECTORS];
    b = (const char *)b + pp_column_start(p->b_stride, p->depth, n) * p->b_type;
    PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++) {
        even[j] = odd[j] = pp_splat(0.0f);
        if (bias && j * PP_LANES < width) even[j] = pp_load_upto(bias + n + j * PP_LANES, width - j * PP_LANES);
    }
    for (int i = 0; i + split < rows; i += 1 + split) {
        PP_UNROLL for (int way = 0; way < 2; way++) {
            if (way > split) break;
            const ptrdiff_t k = p->skip_zeros ? live[i + way] : i + way;
            const ptrdiff_t later = p->skip_zeros ? live[i + way + p->prefetch] : k + p->prefetch;
            if (p->prefetch) pp_prefetch(b, p->b_type, later * stride, width);
            pp_gemv_add_row(way ? odd : even, x[k], b, p->b_type, k * stride, width);
        }
    }
    if (split && rows % 2) {
        const ptrdiff_t k = p->skip_zeros ? live[rows - 1] : rows - 1;
        pp_gemv_add_row(even, x[k], b, p->b_type, k * stride, width);
    }
    PP_UNROLL for (int j = 0; j < PP_GEMV_VECTORS; j++) {
        const pp_vec sum = split ? pp_add(even[j], odd[j]) : even[j];
        if (j * PP_LANES < width)
            pp_store_upto(y + n + j * PP_LANES, p->activation == PP_RELU ? pp_relu(sum) : sum, width - j * PP_LANES);
    }
}

/* Zen 4 widens float16 about 1.6 times as fast in vectors of 256 bits as in those of 512. Older compilers take it
 * for a Zen 3. */
#if PP_LANES == 16 && defined(__F16C__) && (defined(__znver3__) || defined(__znver4__))
PP_INLINE void pp_gemv_panel(float *y, const float *x, const void *b, const float *bias, const pp_layer *p,
                             const int32_t *live, int rows, int n) {
    if (p->b_type != PP_FLOAT16) {
        pp_gemv_tile(y, x, b, bias, p, live, rows, n, PP_PANEL);
        return;
    }
    const uint16_t *const panel = (const uint16_t *)b + pp_column_start(PP_PACKED, p->depth, n);
    __m256 sums[PP_PANEL / 8];
    PP_UNROLL for (int j = 0; j < PP_PANEL / 8; j++)
        sums[j] = bias ? _mm256_loadu_ps(bias + n + 8 * j) : _mm256_setzero_ps();
    PP_PAIRS for (int i = 0; i < rows; i++) {
        const ptrdiff_t k = p->skip_zeros ? live[i] : i;
        PP_UNROLL for (int j = 0; j < PP_PANEL / 8; j++) {
            __m128i halves;
            memcpy(&halves, panel + k * PP_PANEL + 8 * j, sizeof halves);
            sums[j] = _mm256_fmadd_ps(_mm256_set1_ps(x[k]), _mm256_cvtph_ps(halves), sums[j]);
        }
    }
    PP_UNROLL for (int j = 0; j < PP_PANEL / 8; j++)
        _mm256_storeu_ps(y + n + 8 * j, p->activation == PP_RELU ? _mm256_max_ps(_mm256_setzero_ps(), sums[j]) : sums[j]);
}
#else
PP_INLINE void pp_gemv_panel(float *y, const float *x, const void *b, const float *bias, const pp_layer *p,
                             const int32_t *live, int rows, int n) {
    pp_gemv_tile(y, x, b, bias, p, live, rows, n, PP_GEMV_WIDTH);
}
#endif

/* Lists the rows whose input is not zero, and then `spare` more entries for the prefetch to look at. */
PP_INLINE int pp_find_live(int32_t *live, const float *x, int depth, int spare) {
    int count = 0, k = 0;
#if PP_LANES == 16
    for (; k + PP_LANES <= depth; k += PP_LANES) count += pp_list_nonzero(live + count, x + k, k);
#endif
    for (; k < depth; k++) {
        uint32_t bits;
        memcpy(&bits, x + k, sizeof bits);
        live[count] = k;
        count += bits != 0;
    }
    for (int i = 0; i < spare; i++) live[count + i] = depth + i;
    return count;
}

/* Inlined into one function for each shape, in which `p` is a constant. To skip zeros, `live` needs room for
 * depth + prefetch numbers. */
PP_INLINE void pp_gemv(float *y, const float *x, const void *b, const float *bias, int32_t *live, pp_part part,
                       const pp_layer *p) {
    const int rows = p->skip_zeros ? pp_find_live(live, x, p->depth, p->prefetch) : p->depth;
    const int rest = p->columns % PP_GEMV_WIDTH, whole = p->columns - rest;
    const pp_block own = pp_block_of(part, 1, 1, p->columns);
    for (int n = own.first_column; n < pp_least(own.end_column, whole); n += PP_GEMV_WIDTH)
        pp_gemv_panel(y, x, b, bias, p, live, rows, n);
    if (rest && own.end_column > whole) pp_gemv_tile(y, x, b, bias, p, live, rows, whole, rest);
    pp_activate_block(y, 0, own, p->activation);
}
