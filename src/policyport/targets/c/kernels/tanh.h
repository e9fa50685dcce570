#pragma once
#include "vector.h"

/* A minimax fit x P(x^2) / Q(x^2) on [-9, 9], past which tanh rounds to one. */
PP_INLINE pp_vec pp_tanh(pp_vec x) {
    pp_vec t = pp_clamp(x, -10.0f, 10.0f), z = pp_mul(t, t), one = pp_splat(1.0f);
    pp_vec p = pp_fma(z, pp_splat(1.34196095e-8f), pp_splat(2.06611065e-5f));
    pp_vec q = pp_fma(z, pp_splat(7.80464142e-7f), pp_splat(3.29102284e-4f));
    p = pp_fma(z, p, pp_splat(3.4989866e-3f));
    q = pp_fma(z, q, pp_splat(2.58901704e-2f));
    p = pp_fma(z, p, pp_splat(0.133839723f));
    q = pp_fma(z, q, pp_splat(0.467172938f));
    return pp_clamp(pp_div(pp_fma(pp_mul(t, z), p, t), pp_fma(z, q, one)), -1.0f, 1.0f);
}
