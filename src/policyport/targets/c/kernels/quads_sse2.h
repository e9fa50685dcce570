#define PP_INPUT_SHIFT 0
typedef PP_INTS_LIKE(__m128i) pp_ints;

PP_INLINE pp_ints pp_splat_int(int32_t x) { return (pp_ints)_mm_set1_epi32(x); }
PP_INLINE pp_vec pp_to_floats(pp_ints v) { return _mm_cvtepi32_ps((__m128i)v); }

PP_INLINE pp_ints pp_dot(pp_ints sums, pp_ints inputs, pp_ints weights) {
    const __m128i x = (__m128i)inputs, w = (__m128i)weights;
    const __m128i even = _mm_madd_epi16(_mm_and_si128(x, _mm_set1_epi16(0xFF)), _mm_srai_epi16(_mm_slli_epi16(w, 8), 8));
    const __m128i odd = _mm_madd_epi16(_mm_srli_epi16(x, 8), _mm_srai_epi16(w, 8));
    return (pp_ints)_mm_add_epi32((__m128i)sums, _mm_add_epi32(even, odd));
}

PP_INLINE void pp_store_low_bytes(uint8_t *p, pp_vec v) {
    __m128i bytes = _mm_and_si128(_mm_castps_si128(v), _mm_set1_epi32(0xFF));
    bytes = _mm_packs_epi32(bytes, bytes);
    bytes = _mm_packus_epi16(bytes, bytes);
    memcpy(p, &bytes, PP_LANES);
}

PP_INLINE float pp_highest(pp_vec v) {
    v = _mm_max_ps(v, _mm_movehl_ps(v, v));
    return _mm_cvtss_f32(_mm_max_ss(v, _mm_shuffle_ps(v, v, 1)));
}
