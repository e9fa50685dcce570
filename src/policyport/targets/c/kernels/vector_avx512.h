#include <immintrin.h>

#define PP_LANES 16
#define PP_FUSED 1
#define PP_GEMV_VECTORS 4
#define PP_GEMM_VECTORS 4
typedef __m512 pp_vec;
typedef __mmask16 pp_mask;

/* The unmasked forms of several instructions make g++ warn about its own headers. */
#define PP_ALL_LANES ((pp_mask)0xFFFF)

PP_INLINE pp_vec pp_splat(float x) { return _mm512_set1_ps(x); }
PP_INLINE pp_vec pp_load(const float *p) { return _mm512_loadu_ps(p); }
PP_INLINE void pp_store(float *p, pp_vec v) { _mm512_storeu_ps(p, v); }
PP_INLINE pp_vec pp_add(pp_vec a, pp_vec b) { return _mm512_add_ps(a, b); }
PP_INLINE pp_vec pp_sub(pp_vec a, pp_vec b) { return _mm512_sub_ps(a, b); }
PP_INLINE pp_vec pp_mul(pp_vec a, pp_vec b) { return _mm512_mul_ps(a, b); }
PP_INLINE pp_vec pp_div(pp_vec a, pp_vec b) { return _mm512_div_ps(a, b); }
PP_INLINE pp_vec pp_fma(pp_vec a, pp_vec b, pp_vec c) { return _mm512_fmadd_ps(a, b, c); }
PP_INLINE pp_vec pp_above(pp_vec a, pp_vec b) { return _mm512_maskz_max_ps(PP_ALL_LANES, a, b); }
PP_INLINE pp_vec pp_below(pp_vec a, pp_vec b) { return _mm512_maskz_min_ps(PP_ALL_LANES, a, b); }
PP_INLINE pp_vec pp_abs(pp_vec x) { return _mm512_abs_ps(x); }
PP_INLINE pp_vec pp_sqrt(pp_vec x) { return _mm512_mask_sqrt_ps(x, PP_ALL_LANES, x); }
PP_INLINE pp_mask pp_eq(pp_vec a, pp_vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
PP_INLINE pp_mask pp_lt(pp_vec a, pp_vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
PP_INLINE pp_mask pp_le(pp_vec a, pp_vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
PP_INLINE pp_vec pp_select(pp_mask m, pp_vec a, pp_vec b) { return _mm512_mask_blend_ps(m, b, a); }

PP_INLINE pp_vec pp_floor(pp_vec x) {
    return _mm512_mask_roundscale_ps(x, PP_ALL_LANES, x, (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
}

PP_INLINE pp_vec pp_round(pp_vec x) {
    return _mm512_mask_roundscale_ps(x, PP_ALL_LANES, x, (_MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

PP_INLINE pp_vec pp_two_to(pp_vec n) { return _mm512_maskz_scalef_ps(PP_ALL_LANES, pp_splat(1.0f), n); }

PP_INLINE float pp_total(pp_vec v) {
    __m128 quarter[4], sum;
    memcpy(quarter, &v, sizeof quarter);
    sum = _mm_add_ps(_mm_add_ps(quarter[0], quarter[1]), _mm_add_ps(quarter[2], quarter[3]));
    sum = _mm_add_ps(sum, _mm_movehl_ps(sum, sum));
    return _mm_cvtss_f32(_mm_add_ss(sum, _mm_movehdup_ps(sum)));
}

PP_INLINE pp_vec pp_load_bytes(const uint8_t *p) {
    __m128i bytes;
    memcpy(&bytes, p, sizeof bytes);
    return _mm512_maskz_cvtepi32_ps(PP_ALL_LANES, _mm512_maskz_cvtepu8_epi32(PP_ALL_LANES, bytes));
}

PP_INLINE pp_vec pp_load_halves(const uint16_t *p) {
    __m256i halves;
    memcpy(&halves, p, sizeof halves);
    return _mm512_maskz_cvtph_ps(PP_ALL_LANES, halves);
}

PP_INLINE pp_vec pp_load_some(const float *p, int count) {
    return _mm512_maskz_loadu_ps((pp_mask)((1u << count) - 1), p);
}

PP_INLINE void pp_store_some(float *p, pp_vec v, int count) {
    _mm512_mask_storeu_ps(p, (pp_mask)((1u << count) - 1), v);
}

/* Counts the lanes with any bit set, and lists their positions, from `first` up. It writes a whole vector. */
PP_INLINE int pp_list_nonzero(int32_t *list, const float *x, int first) {
    const __m512i bits = _mm512_loadu_si512(x), lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    const pp_mask nonzero = _mm512_test_epi32_mask(bits, bits);
    _mm512_storeu_si512(list, _mm512_maskz_compress_epi32(nonzero, _mm512_add_epi32(lanes, _mm512_set1_epi32(first))));
    return (int)_mm_popcnt_u32(nonzero);
}
