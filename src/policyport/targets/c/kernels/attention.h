#pragma once
#include "gemm.h"
#include "softmax.h"

/* One head of y = softmax(q k scale + mask) v, a few queries at a time. So the scores never leave the cache, and the
 * memory that they take does not grow with the square of the tokens. */
typedef struct {
    pp_product scoring, mixing; /* q k, and the weights times v */
    float scale;
    int mask_stride;
} pp_head;

/* `height` queries from query m. */
PP_INLINE void pp_attend(float *y, const float *q, const float *k, const float *v, const float *mask, float *scratch,
                         const pp_head *p, int m, int height) {
    const int keys = p->scoring.columns;
    float *const scores = scratch, *const weights = scratch + PP_GEMM_ROWS * keys;
    for (int first = 0; first < keys; first += PP_PANEL)
        pp_gemm_block(scores, q + pp_offset(p->scoring.rows, m), k, NULL, &p->scoring, 0, first, height);
    for (int r = 0; r < height && (mask || p->scale != 1.0f); r++) {
        for (int i = 0; i < keys; i += PP_LANES) {
            pp_vec score = pp_mul(pp_load_upto(scores + r * keys + i, keys - i), pp_splat(p->scale));
            if (mask) score = pp_add(score, pp_load_upto(mask + (m + r) * p->mask_stride + i, keys - i));
            pp_store_upto(scores + r * keys + i, score, keys - i);
        }
    }
    pp_softmax(weights, scores, height, keys, pp_whole());
    for (int first = 0; first < p->mixing.columns; first += PP_PANEL)
        pp_gemm_block(y + m * p->mixing.y_stride, weights, v, NULL, &p->mixing, 0, first, height);
}

/* Inlined into one function for each shape, in which `p` is a constant. Tasks share the queries. */
PP_INLINE void pp_attention(float *y, const float *q, const float *k, const float *v, const float *mask, float *scratch,
                            pp_part part, const pp_head *p) {
    const int queries = pp_count(p->scoring.rows), rest = queries % PP_GEMM_ROWS, whole = queries - rest;
    const int end = pp_part_end(part, queries, PP_GEMM_ROWS);
    for (int m = pp_part_start(part, queries, PP_GEMM_ROWS); m < pp_least(end, whole); m += PP_GEMM_ROWS)
        pp_attend(y, q, k, v, mask, scratch, p, m, PP_GEMM_ROWS);
    if (rest && end > whole) pp_attend(y, q, k, v, mask, scratch, p, whole, rest);
}
