#define PP_INPUT_SHIFT 0
typedef int32_t pp_ints;

PP_INLINE pp_ints pp_splat_int(int32_t x) { return x; }
PP_INLINE pp_vec pp_to_floats(pp_ints v) { return (float)v; }
PP_INLINE float pp_highest(pp_vec v) { return v; }

PP_INLINE void pp_store_low_bytes(uint8_t *p, pp_vec v) {
    uint32_t bits;
    memcpy(&bits, &v, sizeof bits);
    *p = (uint8_t)bits;
}

#if defined(__ARM_FEATURE_SIMD32) && (defined(__clang__) || __GNUC__ >= 10) && !defined(PP_PORTABLE)
#include <arm_acle.h>

/* The DSP instructions of a Cortex-M4, M7 or M33 widen every other byte, and add two products at once. */
PP_INLINE pp_ints pp_dot(pp_ints sums, pp_ints x, pp_ints w) {
    sums = __smlad((int32_t)__uxtb16((uint32_t)x), __sxtb16(w), sums);
    return __smlad((int32_t)__uxtb16((uint32_t)x >> 8), __sxtb16(w >> 8), sums);
}
#else
PP_INLINE pp_ints pp_dot(pp_ints sums, pp_ints x, pp_ints w) {
    PP_UNROLL for (int shift = 0; shift < 32; shift += 8)
        sums += (int32_t)(uint8_t)((uint32_t)x >> shift) * (int8_t)((uint32_t)w >> shift);
    return sums;
}
#endif
