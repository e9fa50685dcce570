#include <wasm_simd128.h>

#define PP_LANES 4
#define PP_FUSED 0
#define PP_GEMV_VECTORS 8
#define PP_GEMM_VECTORS 2
#define PP_GEMM_ROWS 4 /* an engine keeps some of x86's 16 registers for itself */
typedef v128_t pp_vec;
typedef v128_t pp_mask;

PP_INLINE pp_vec pp_splat(float x) { return wasm_f32x4_splat(x); }
PP_INLINE pp_vec pp_load(const float *p) { return wasm_v128_load(p); }
PP_INLINE void pp_store(float *p, pp_vec v) { wasm_v128_store(p, v); }
PP_INLINE pp_vec pp_add(pp_vec a, pp_vec b) { return wasm_f32x4_add(a, b); }
PP_INLINE pp_vec pp_sub(pp_vec a, pp_vec b) { return wasm_f32x4_sub(a, b); }
PP_INLINE pp_vec pp_mul(pp_vec a, pp_vec b) { return wasm_f32x4_mul(a, b); }
PP_INLINE pp_vec pp_div(pp_vec a, pp_vec b) { return wasm_f32x4_div(a, b); }
PP_INLINE pp_vec pp_fma(pp_vec a, pp_vec b, pp_vec c) { return pp_add(pp_mul(a, b), c); }
PP_INLINE pp_vec pp_abs(pp_vec x) { return wasm_f32x4_abs(x); }
PP_INLINE pp_vec pp_sqrt(pp_vec x) { return wasm_f32x4_sqrt(x); }
PP_INLINE pp_vec pp_floor(pp_vec x) { return wasm_f32x4_floor(x); }
PP_INLINE pp_vec pp_round(pp_vec x) { return wasm_f32x4_nearest(x); }
PP_INLINE pp_mask pp_eq(pp_vec a, pp_vec b) { return wasm_f32x4_eq(a, b); }
PP_INLINE pp_mask pp_lt(pp_vec a, pp_vec b) { return wasm_f32x4_lt(a, b); }
PP_INLINE pp_mask pp_le(pp_vec a, pp_vec b) { return wasm_f32x4_le(a, b); }
PP_INLINE pp_vec pp_select(pp_mask m, pp_vec a, pp_vec b) { return wasm_v128_bitselect(a, b, m); }

/* On x86 these are one instruction each, unlike max and min. They give their first argument if either is NaN. */
PP_INLINE pp_vec pp_above(pp_vec a, pp_vec b) { return wasm_f32x4_pmax(b, a); }
PP_INLINE pp_vec pp_below(pp_vec a, pp_vec b) { return wasm_f32x4_pmin(b, a); }

PP_INLINE pp_vec pp_two_to(pp_vec n) { return wasm_i32x4_shl(pp_add(n, pp_splat(PP_EXPONENT_BIAS)), 23); }

PP_INLINE float pp_total(pp_vec v) {
    v = pp_add(v, wasm_i32x4_shuffle(v, v, 2, 3, 2, 3));
    return wasm_f32x4_extract_lane(v, 0) + wasm_f32x4_extract_lane(v, 1);
}

PP_INLINE pp_vec pp_load_bytes(const uint8_t *p) {
    return wasm_f32x4_convert_i32x4(wasm_u32x4_extend_low_u16x8(wasm_u16x8_extend_low_u8x16(wasm_v128_load32_zero(p))));
}

PP_INLINE pp_vec pp_load_halves(const uint16_t *p) {
    const v128_t bits = wasm_i32x4_shl(wasm_i32x4_load16x4(p), 13);
    return pp_mul(wasm_v128_andnot(bits, wasm_i32x4_splat(PP_HALF_GAP)), pp_splat(PP_HALF_SCALE));
}

PP_INLINE pp_vec pp_load_some(const float *p, int count) {
    const pp_vec v = count > 1 ? wasm_v128_load64_zero(p) : wasm_v128_load32_zero(p);
    return count > 2 ? wasm_f32x4_replace_lane(v, 2, p[2]) : v;
}

PP_INLINE void pp_store_some(float *p, pp_vec v, int count) {
    p[0] = wasm_f32x4_extract_lane(v, 0);
    if (count > 1) p[1] = wasm_f32x4_extract_lane(v, 1);
    if (count > 2) p[2] = wasm_f32x4_extract_lane(v, 2);
}
