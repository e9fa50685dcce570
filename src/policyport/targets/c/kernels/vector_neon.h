#include <arm_neon.h>

#define PP_LANES 4
#define PP_FUSED 1
#define PP_GEMV_VECTORS 16
#define PP_GEMM_VECTORS 4
typedef float32x4_t pp_vec;
typedef uint32x4_t pp_mask;

PP_INLINE pp_vec pp_splat(float x) { return vdupq_n_f32(x); }
PP_INLINE pp_vec pp_load(const float *p) { return vld1q_f32(p); }
PP_INLINE void pp_store(float *p, pp_vec v) { vst1q_f32(p, v); }
PP_INLINE pp_vec pp_add(pp_vec a, pp_vec b) { return vaddq_f32(a, b); }
PP_INLINE pp_vec pp_sub(pp_vec a, pp_vec b) { return vsubq_f32(a, b); }
PP_INLINE pp_vec pp_mul(pp_vec a, pp_vec b) { return vmulq_f32(a, b); }
PP_INLINE pp_vec pp_div(pp_vec a, pp_vec b) { return vdivq_f32(a, b); }
PP_INLINE pp_vec pp_fma(pp_vec a, pp_vec b, pp_vec c) { return vfmaq_f32(c, a, b); }
PP_INLINE pp_vec pp_above(pp_vec a, pp_vec b) { return vmaxq_f32(a, b); }
PP_INLINE pp_vec pp_below(pp_vec a, pp_vec b) { return vminq_f32(a, b); }
PP_INLINE pp_vec pp_abs(pp_vec x) { return vabsq_f32(x); }
PP_INLINE pp_vec pp_sqrt(pp_vec x) { return vsqrtq_f32(x); }
PP_INLINE pp_vec pp_floor(pp_vec x) { return vrndmq_f32(x); }
PP_INLINE pp_vec pp_round(pp_vec x) { return vrndnq_f32(x); }
PP_INLINE pp_mask pp_eq(pp_vec a, pp_vec b) { return vceqq_f32(a, b); }
PP_INLINE pp_mask pp_lt(pp_vec a, pp_vec b) { return vcltq_f32(a, b); }
PP_INLINE pp_mask pp_le(pp_vec a, pp_vec b) { return vcleq_f32(a, b); }
PP_INLINE pp_vec pp_select(pp_mask m, pp_vec a, pp_vec b) { return vbslq_f32(m, a, b); }
PP_INLINE float pp_total(pp_vec v) { return vaddvq_f32(v); }

PP_INLINE pp_vec pp_two_to(pp_vec n) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(pp_add(n, pp_splat(PP_EXPONENT_BIAS))), 23));
}

PP_INLINE pp_vec pp_load_bytes(const uint8_t *p) {
    uint32_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(bytes))))));
}

PP_INLINE pp_vec pp_load_halves(const uint16_t *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }

PP_INLINE pp_vec pp_load_some(const float *p, int count) {
    pp_vec v = vsetq_lane_f32(p[0], pp_splat(0.0f), 0);
    if (count > 1) v = vsetq_lane_f32(p[1], v, 1);
    if (count > 2) v = vsetq_lane_f32(p[2], v, 2);
    return v;
}

PP_INLINE void pp_store_some(float *p, pp_vec v, int count) {
    p[0] = vgetq_lane_f32(v, 0);
    if (count > 1) p[1] = vgetq_lane_f32(v, 1);
    if (count > 2) p[2] = vgetq_lane_f32(v, 2);
}
