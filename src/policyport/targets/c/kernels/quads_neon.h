#define PP_INPUT_SHIFT 128
typedef int32x4_t pp_ints;

PP_INLINE pp_ints pp_splat_int(int32_t x) { return vdupq_n_s32(x); }
PP_INLINE pp_vec pp_to_floats(pp_ints v) { return vcvtq_f32_s32(v); }
PP_INLINE float pp_highest(pp_vec v) { return vmaxvq_f32(v); }

PP_INLINE pp_ints pp_dot(pp_ints sums, pp_ints x, pp_ints w) {
    const int8x16_t inputs = vreinterpretq_s8_s32(x), weights = vreinterpretq_s8_s32(w);
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sums, inputs, weights);
#else
    const int16x8_t low = vmull_s8(vget_low_s8(inputs), vget_low_s8(weights));
    return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(inputs, weights)));
#endif
}

PP_INLINE void pp_store_low_bytes(uint8_t *p, pp_vec v) {
    const uint16x4_t halves = vmovn_u32(vreinterpretq_u32_f32(v));
    const uint8x8_t bytes = vmovn_u16(vcombine_u16(halves, halves));
    memcpy(p, &bytes, PP_LANES);
}
