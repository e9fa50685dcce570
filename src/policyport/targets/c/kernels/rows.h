#pragma once
#include "vector.h"

/* Reductions of `count` consecutive numbers. NaN anywhere gives NaN. */
PP_INLINE float pp_row_sum(const float *x, int count) {
    /* Summing in blocks keeps the rounding error of a long row small. */
    const int block = 32 * PP_LANES, rest = count % PP_LANES, whole = count - rest;
    pp_vec total = rest ? pp_load_some(x + whole, rest) : pp_splat(0.0f);
    for (int start = 0; start < whole; start += block) {
        pp_vec sum = pp_splat(0.0f);
        for (int i = start; i < pp_least(start + block, whole); i += PP_LANES) sum = pp_add(sum, pp_load(x + i));
        total = pp_add(total, sum);
    }
    return pp_total(total);
}

PP_INLINE int32_t pp_row_argmax(const float *x, int count) {
    int32_t best = 0;
    for (int i = 1; i < count && !isnan(x[best]); i++)
        if (!(x[i] <= x[best])) best = i;
    return best;
}

PP_INLINE float pp_row_max(const float *x, int count) {
    float lanes[PP_LANES], largest;
    int unordered = 0;
    if (count >= PP_LANES) {
        pp_vec v = pp_load(x + count - PP_LANES); /* the ragged end, which may overlap the rest */
        for (int i = 0; i < count - PP_LANES; i += PP_LANES) v = pp_maximum(pp_load(x + i), v);
        pp_store(lanes, v);
        x = lanes;
    }
    largest = x[0];
    for (int i = 0; i < pp_least(count, PP_LANES); i++) {
        largest = x[i] > largest ? x[i] : largest;
        unordered |= isnan(x[i]);
    }
    return unordered ? NAN : largest;
}
