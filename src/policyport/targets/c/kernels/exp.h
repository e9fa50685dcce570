#pragma once
#include "vector.h"

/* e^r - 1 for |r| <= ln 2 / 2. */
PP_INLINE pp_vec pp_small_expm1(pp_vec r) {
    pp_vec p = pp_fma(r, pp_splat(1.38825219e-3f), pp_splat(8.36651925e-3f));
    p = pp_fma(r, p, pp_splat(4.16671998e-2f));
    p = pp_fma(r, p, pp_splat(0.166665436f));
    p = pp_fma(r, p, pp_splat(0.499999982f));
    return pp_fma(pp_mul(r, r), p, r);
}

/* The whole number nearest to x / ln 2. With a fused multiply-add, adding a large number does the rounding. */
PP_INLINE pp_vec pp_octaves(pp_vec x) {
    const pp_vec log2_e = pp_splat(1.44269504f), large = pp_splat(12582912.0f);
#if PP_FUSED && !defined(__FAST_MATH__)
    return pp_sub(pp_fma(x, log2_e, large), large);
#else
    return (void)large, pp_round(pp_mul(x, log2_e));
#endif
}

PP_INLINE pp_vec pp_exp(pp_vec x) {
    pp_vec t = pp_clamp(x, -105.0f, 89.0f), n = pp_octaves(t);
    /* ln 2 in two parts, so that the first product is exact. */
    pp_vec p = pp_small_expm1(pp_fma(n, pp_splat(2.12194440e-4f), pp_fma(n, pp_splat(-0.693359375f), t)));
    /* 2^n as two factors, which reach zero and infinity. A masked score, far below, must not pass through the
     * denormal numbers on its way to zero: they are slow. */
    pp_vec half = pp_round(pp_mul(n, pp_splat(0.5f))), first = pp_two_to(half);
    pp_vec second = pp_select(pp_lt(x, pp_splat(-104.0f)), pp_splat(0.0f), pp_two_to(pp_sub(n, half)));
    return pp_mul(pp_fma(p, first, first), second);
}

PP_INLINE pp_vec pp_sigmoid(pp_vec x) {
    pp_vec one = pp_splat(1.0f), small = pp_exp(pp_sub(pp_splat(0.0f), pp_abs(x)));
    return pp_div(pp_select(pp_lt(x, pp_splat(0.0f)), small, one), pp_add(one, small));
}

/* x above zero, and e^x - 1 below it, with no cancellation near zero. */
PP_INLINE pp_vec pp_elu(pp_vec x) {
    pp_vec t = pp_above(pp_splat(-20.0f), x), n = pp_octaves(t), scale = pp_two_to(n);
    pp_vec p = pp_small_expm1(pp_fma(n, pp_splat(-0.693147181f), t));
    pp_vec negative = pp_fma(p, scale, pp_sub(scale, pp_splat(1.0f)));
    return pp_select(pp_lt(x, pp_splat(0.0f)), negative, x);
}
