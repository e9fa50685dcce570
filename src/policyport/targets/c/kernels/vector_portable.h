#define PP_LANES 1
#define PP_FUSED 0
#define PP_GEMV_VECTORS 8
#define PP_GEMM_VECTORS 4
typedef float pp_vec;
typedef int pp_mask;

PP_INLINE pp_vec pp_splat(float x) { return x; }
PP_INLINE pp_vec pp_load(const float *p) { return *p; }
PP_INLINE void pp_store(float *p, pp_vec v) { *p = v; }
PP_INLINE pp_vec pp_add(pp_vec a, pp_vec b) { return a + b; }
PP_INLINE pp_vec pp_sub(pp_vec a, pp_vec b) { return a - b; }
PP_INLINE pp_vec pp_mul(pp_vec a, pp_vec b) { return a * b; }
PP_INLINE pp_vec pp_div(pp_vec a, pp_vec b) { return a / b; }
PP_INLINE pp_vec pp_above(pp_vec a, pp_vec b) { return a > b ? a : b; }
PP_INLINE pp_vec pp_below(pp_vec a, pp_vec b) { return a < b ? a : b; }
PP_INLINE pp_vec pp_abs(pp_vec x) { return fabsf(x); }
PP_INLINE pp_vec pp_sqrt(pp_vec x) { return sqrtf(x); }
PP_INLINE pp_vec pp_floor(pp_vec x) { return floorf(x); }
PP_INLINE pp_vec pp_round(pp_vec x) { return rintf(x); }
PP_INLINE pp_mask pp_eq(pp_vec a, pp_vec b) { return a == b; }
PP_INLINE pp_mask pp_lt(pp_vec a, pp_vec b) { return a < b; }
PP_INLINE pp_mask pp_le(pp_vec a, pp_vec b) { return a <= b; }
PP_INLINE pp_vec pp_select(pp_mask m, pp_vec a, pp_vec b) { return m ? a : b; }
PP_INLINE float pp_total(pp_vec v) { return v; }
PP_INLINE pp_vec pp_load_bytes(const uint8_t *p) { return (float)*p; }
PP_INLINE pp_vec pp_load_some(const float *p, int count) { return count > 0 ? *p : 0.0f; }

PP_INLINE pp_vec pp_load_halves(const uint16_t *p) {
    const uint32_t bits = (uint32_t)(int16_t)*p << 13 & ~(uint32_t)PP_HALF_GAP;
    float value;
    memcpy(&value, &bits, sizeof bits);
    return value * PP_HALF_SCALE;
}

PP_INLINE void pp_store_some(float *p, pp_vec v, int count) {
    if (count > 0) *p = v;
}

PP_INLINE pp_vec pp_fma(pp_vec a, pp_vec b, pp_vec c) {
#if defined(__FP_FAST_FMAF) && defined(__OPTIMIZE__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

PP_INLINE pp_vec pp_two_to(pp_vec n) {
    float value = n + PP_EXPONENT_BIAS;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits <<= 23;
    memcpy(&value, &bits, sizeof bits);
    return value;
}
