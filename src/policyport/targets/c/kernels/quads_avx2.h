#define PP_INPUT_SHIFT 0
typedef PP_INTS_LIKE(__m256i) pp_ints;

PP_INLINE pp_ints pp_splat_int(int32_t x) { return (pp_ints)_mm256_set1_epi32(x); }
PP_INLINE pp_vec pp_to_floats(pp_ints v) { return _mm256_cvtepi32_ps((__m256i)v); }

PP_INLINE pp_ints pp_dot(pp_ints sums, pp_ints x, pp_ints w) {
#if defined(__AVXVNNI__)
    return (pp_ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)x, (__m256i)w);
#else
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)x, (__m256i)w);
    return (pp_ints)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#endif
}

PP_INLINE void pp_store_low_bytes(uint8_t *p, pp_vec v) {
    const __m256i quads = _mm256_shuffle_epi8(_mm256_castps_si256(v), _mm256_set1_epi32(0x0C080400));
    const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1));
    memcpy(p, &bytes, PP_LANES);
}

PP_INLINE float pp_highest(pp_vec v) {
    __m128 high = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    high = _mm_max_ps(high, _mm_movehl_ps(high, high));
    return _mm_cvtss_f32(_mm_max_ss(high, _mm_movehdup_ps(high)));
}
