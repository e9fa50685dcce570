#pragma once
#include "vector.h"

/* Bytes and booleans in vectors. A boolean is a byte in memory, where any but zero is true, and 0 or 1 in a lane. */
PP_INLINE pp_vec pp_load_bytes_upto(const uint8_t *p, int count) {
    uint8_t bytes[PP_LANES] = {0};
    if (count >= PP_LANES) return pp_load_bytes(p);
    for (int i = 0; i < PP_LANES; i++)
        if (i < count) bytes[i] = p[i];
    return pp_load_bytes(bytes);
}

PP_INLINE pp_vec pp_load_flags_upto(const uint8_t *p, int count) {
    return pp_below(pp_splat(1.0f), pp_load_bytes_upto(p, count));
}

PP_INLINE void pp_store_flags_upto(uint8_t *p, pp_vec v, int count) {
    float lanes[PP_LANES];
    pp_store(lanes, v);
    for (int i = 0; i < PP_LANES; i++)
        if (i < count) p[i] = lanes[i] > 0.0f;
}

PP_INLINE pp_vec pp_flag(pp_mask m) { return pp_select(m, pp_splat(1.0f), pp_splat(0.0f)); }
PP_INLINE pp_vec pp_not(pp_vec x) { return pp_flag(pp_eq(x, pp_splat(0.0f))); }
PP_INLINE pp_vec pp_where(pp_vec flag, pp_vec a, pp_vec b) { return pp_select(pp_lt(pp_splat(0.0f), flag), a, b); }
