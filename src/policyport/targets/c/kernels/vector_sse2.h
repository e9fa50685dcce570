#include <emmintrin.h>

#define PP_LANES 4
#define PP_FUSED 0
#define PP_GEMV_VECTORS 8
#define PP_GEMM_VECTORS 2
typedef __m128 pp_vec;
typedef __m128 pp_mask;

PP_INLINE pp_vec pp_splat(float x) { return _mm_set1_ps(x); }
PP_INLINE pp_vec pp_load(const float *p) { return _mm_loadu_ps(p); }
PP_INLINE void pp_store(float *p, pp_vec v) { _mm_storeu_ps(p, v); }
PP_INLINE pp_vec pp_add(pp_vec a, pp_vec b) { return _mm_add_ps(a, b); }
PP_INLINE pp_vec pp_sub(pp_vec a, pp_vec b) { return _mm_sub_ps(a, b); }
PP_INLINE pp_vec pp_mul(pp_vec a, pp_vec b) { return _mm_mul_ps(a, b); }
PP_INLINE pp_vec pp_div(pp_vec a, pp_vec b) { return _mm_div_ps(a, b); }
PP_INLINE pp_vec pp_fma(pp_vec a, pp_vec b, pp_vec c) { return pp_add(pp_mul(a, b), c); }
PP_INLINE pp_vec pp_above(pp_vec a, pp_vec b) { return _mm_max_ps(a, b); }
PP_INLINE pp_vec pp_below(pp_vec a, pp_vec b) { return _mm_min_ps(a, b); }
PP_INLINE pp_vec pp_abs(pp_vec x) { return _mm_andnot_ps(pp_splat(-0.0f), x); }
PP_INLINE pp_vec pp_sqrt(pp_vec x) { return _mm_sqrt_ps(x); }
PP_INLINE pp_mask pp_eq(pp_vec a, pp_vec b) { return _mm_cmpeq_ps(a, b); }
PP_INLINE pp_mask pp_lt(pp_vec a, pp_vec b) { return _mm_cmplt_ps(a, b); }
PP_INLINE pp_mask pp_le(pp_vec a, pp_vec b) { return _mm_cmple_ps(a, b); }
PP_INLINE pp_vec pp_select(pp_mask m, pp_vec a, pp_vec b) { return _mm_or_ps(_mm_and_ps(m, a), _mm_andnot_ps(m, b)); }

/* From 2^23 up, every float is whole already. */
PP_INLINE pp_vec pp_round(pp_vec x) {
    return pp_select(pp_lt(pp_abs(x), pp_splat(8388608.0f)), _mm_cvtepi32_ps(_mm_cvtps_epi32(x)), x);
}

PP_INLINE pp_vec pp_floor(pp_vec x) {
    const pp_vec nearest = pp_round(x);
    return pp_sub(nearest, _mm_and_ps(pp_lt(x, nearest), pp_splat(1.0f)));
}

PP_INLINE pp_vec pp_two_to(pp_vec n) {
    return _mm_castsi128_ps(_mm_slli_epi32(_mm_castps_si128(pp_add(n, pp_splat(PP_EXPONENT_BIAS))), 23));
}

PP_INLINE float pp_total(pp_vec v) {
    v = pp_add(v, _mm_movehl_ps(v, v));
    return _mm_cvtss_f32(_mm_add_ss(v, _mm_shuffle_ps(v, v, 1)));
}

PP_INLINE pp_vec pp_load_bytes(const uint8_t *p) {
    const __m128i zero = _mm_setzero_si128();
    int32_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return _mm_cvtepi32_ps(_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(bytes), zero), zero));
}

PP_INLINE pp_vec pp_load_halves(const uint16_t *p) {
    int64_t halves;
    memcpy(&halves, p, sizeof halves);
    const __m128i bits = _mm_srai_epi32(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_set_epi64x(0, halves)), 3);
    return pp_mul(_mm_castsi128_ps(_mm_andnot_si128(_mm_set1_epi32(PP_HALF_GAP), bits)), pp_splat(PP_HALF_SCALE));
}

PP_INLINE pp_vec pp_load_some(const float *p, int count) {
    return _mm_setr_ps(p[0], count > 1 ? p[1] : 0.0f, count > 2 ? p[2] : 0.0f, 0.0f);
}

PP_INLINE void pp_store_some(float *p, pp_vec v, int count) {
    p[0] = _mm_cvtss_f32(v);
    if (count > 1) p[1] = _mm_cvtss_f32(_mm_shuffle_ps(v, v, 1));
    if (count > 2) p[2] = _mm_cvtss_f32(_mm_movehl_ps(v, v));
}
