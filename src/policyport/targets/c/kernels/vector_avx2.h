#include <immintrin.h>

#define PP_LANES 8
#define PP_FUSED 1
#define PP_GEMV_VECTORS 8
#define PP_GEMM_VECTORS 2
typedef __m256 pp_vec;
typedef __m256 pp_mask;

PP_INLINE pp_vec pp_splat(float x) { return _mm256_set1_ps(x); }
PP_INLINE pp_vec pp_load(const float *p) { return _mm256_loadu_ps(p); }
PP_INLINE void pp_store(float *p, pp_vec v) { _mm256_storeu_ps(p, v); }
PP_INLINE pp_vec pp_add(pp_vec a, pp_vec b) { return _mm256_add_ps(a, b); }
PP_INLINE pp_vec pp_sub(pp_vec a, pp_vec b) { return _mm256_sub_ps(a, b); }
PP_INLINE pp_vec pp_mul(pp_vec a, pp_vec b) { return _mm256_mul_ps(a, b); }
PP_INLINE pp_vec pp_div(pp_vec a, pp_vec b) { return _mm256_div_ps(a, b); }
PP_INLINE pp_vec pp_fma(pp_vec a, pp_vec b, pp_vec c) { return _mm256_fmadd_ps(a, b, c); }
PP_INLINE pp_vec pp_above(pp_vec a, pp_vec b) { return _mm256_max_ps(a, b); }
PP_INLINE pp_vec pp_below(pp_vec a, pp_vec b) { return _mm256_min_ps(a, b); }
PP_INLINE pp_vec pp_abs(pp_vec x) { return _mm256_andnot_ps(pp_splat(-0.0f), x); }
PP_INLINE pp_vec pp_sqrt(pp_vec x) { return _mm256_sqrt_ps(x); }
PP_INLINE pp_vec pp_floor(pp_vec x) { return _mm256_floor_ps(x); }
PP_INLINE pp_vec pp_round(pp_vec x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
PP_INLINE pp_mask pp_eq(pp_vec a, pp_vec b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }
PP_INLINE pp_mask pp_lt(pp_vec a, pp_vec b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }
PP_INLINE pp_mask pp_le(pp_vec a, pp_vec b) { return _mm256_cmp_ps(a, b, _CMP_LE_OQ); }
PP_INLINE pp_vec pp_select(pp_mask m, pp_vec a, pp_vec b) { return _mm256_blendv_ps(b, a, m); }

PP_INLINE pp_vec pp_two_to(pp_vec n) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(pp_add(n, pp_splat(PP_EXPONENT_BIAS))), 23));
}

PP_INLINE float pp_total(pp_vec v) {
    __m128 half = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_add_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

PP_INLINE pp_vec pp_load_bytes(const uint8_t *p) {
    int64_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_set_epi64x(0, bytes)));
}

PP_INLINE pp_vec pp_load_halves(const uint16_t *p) {
    __m128i halves;
    memcpy(&halves, p, sizeof halves);
#if defined(__F16C__) || defined(_MSC_VER)
    return _mm256_cvtph_ps(halves);
#else
    const __m256i bits = _mm256_slli_epi32(_mm256_cvtepi16_epi32(halves), 13);
    return pp_mul(_mm256_castsi256_ps(_mm256_andnot_si256(_mm256_set1_epi32(PP_HALF_GAP), bits)), pp_splat(PP_HALF_SCALE));
#endif
}

PP_INLINE pp_vec pp_load_some(const float *p, int count) {
    return _mm256_maskload_ps(p, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
}

/* In pieces, because the masked store is very slow on AMD processors. */
PP_INLINE void pp_store_some(float *p, pp_vec v, int count) {
    __m128 part = _mm256_castps256_ps128(v);
    if (count & 4) {
        _mm_storeu_ps(p, part);
        part = _mm256_extractf128_ps(v, 1);
        p += 4;
    }
    if (count & 2) {
        memcpy(p, &part, 2 * sizeof(float));
        part = _mm_movehl_ps(part, part);
        p += 2;
    }
    if (count & 1) _mm_store_ss(p, part);
}
