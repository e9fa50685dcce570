#pragma once
#include "vector.h"

/* Functions that policies apply to few numbers go to libm, one lane at a time. */
PP_INLINE pp_vec pp_each(float (*function)(float), pp_vec x, int count) {
    float lanes[PP_LANES];
    pp_store(lanes, x);
    for (int i = 0; i < pp_least(count, PP_LANES); i++) lanes[i] = function(lanes[i]);
    return pp_load(lanes);
}

PP_INLINE pp_vec pp_power(pp_vec x, pp_vec y, int count) {
    float bases[PP_LANES], exponents[PP_LANES];
    pp_store(bases, x);
    pp_store(exponents, y);
    for (int i = 0; i < pp_least(count, PP_LANES); i++) bases[i] = powf(bases[i], exponents[i]);
    return pp_load(bases);
}
