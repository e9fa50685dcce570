#pragma once
#include "vector.h"

/* The numbers that a layer or group normalisation takes together: `count` runs of `length`, `stride` apart. */
typedef struct {
    int count, length, stride;
} pp_runs;

/* The mean of the numbers, or of their squares. Summing in blocks keeps the rounding error of many numbers small. */
PP_INLINE float pp_mean(const float *x, const pp_runs *p, int of_squares) {
    const int is_long = p->count * ((p->length + PP_LANES - 1) / PP_LANES) > 32;
    pp_vec total = pp_splat(0.0f), block = total;
    for (int run = 0, added = 0; run < p->count; run++, x += p->stride) {
        for (int i = 0; i < p->length; i += PP_LANES) {
            const pp_vec some = pp_load_upto(x + i, p->length - i);
            block = pp_add(block, of_squares ? pp_mul(some, some) : some);
            if (is_long && ++added % 32 == 0) total = pp_add(total, block), block = pp_splat(0.0f);
        }
    }
    return pp_total(pp_add(total, block)) / (float)(p->count * p->length);
}

/* y = (x - shift) factor */
PP_INLINE void pp_shift_and_scale(float *y, const float *x, float shift, float factor, const pp_runs *p) {
    for (int run = 0; run < p->count; run++, x += p->stride, y += p->stride) {
        for (int i = 0; i < p->length; i += PP_LANES) {
            const pp_vec centred = pp_sub(pp_load_upto(x + i, p->length - i), pp_splat(shift));
            pp_store_upto(y + i, pp_mul(centred, pp_splat(factor)), p->length - i);
        }
    }
}

/* y = (x - mean) / sqrt(variance + epsilon). The numbers stay in the cache between the passes. */
PP_INLINE void pp_standardize(float *y, const float *x, float epsilon, const pp_runs *p) {
    pp_shift_and_scale(y, x, pp_mean(x, p, 0), 1.0f, p);
    pp_shift_and_scale(y, y, 0.0f, 1.0f / sqrtf(pp_mean(y, p, 1) + epsilon), p);
}
