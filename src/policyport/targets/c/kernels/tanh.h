#pragma once
#include "vector.h"

/* A minimax fit x P(x^2) / Q(x^2), which never leaves [-1, 1]. With fused multiply-adds it first reaches one at
 * exactly the bound below. Without them it rounds otherwise, so the result is clamped. */
PP_INLINE pp_vec pp_tanh(pp_vec x) {
    const float bound = PP_FUSED ? 7.82536888f : 10.0f;
    pp_vec t = pp_clamp(x, -bound, bound), z = pp_mul(t, t);
    pp_vec p = pp_fma(z, pp_splat(0.0171943959f), pp_splat(26.4728451f));
    pp_vec q = pp_add(z, pp_splat(421.675079f));
    p = pp_fma(z, p, pp_splat(4483.2124f));
    q = pp_fma(z, q, pp_splat(33172.7852f));
    p = pp_fma(z, p, pp_splat(171487.344f));
    q = pp_fma(z, q, pp_splat(598583.5f));
    p = pp_fma(z, p, pp_splat(1281288.88f));
    q = pp_fma(z, q, pp_splat(1281288.88f));
    t = pp_div(pp_mul(t, p), q);
    return PP_FUSED ? t : pp_clamp(t, -1.0f, 1.0f);
}
