#pragma once
#include "vector.h"

/* Part of a float16 array, which is followed by a vector's worth of zeros. */
PP_INLINE void pp_widen(float *y, const uint16_t *halves, int count) {
    for (int i = 0; i < count; i += PP_LANES) pp_store_upto(y + i, pp_load_halves(halves + i), count - i);
}
