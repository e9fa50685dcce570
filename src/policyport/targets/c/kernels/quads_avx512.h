#define PP_INPUT_SHIFT 0
typedef PP_INTS_LIKE(__m512i) pp_ints;

PP_INLINE pp_ints pp_splat_int(int32_t x) { return (pp_ints)_mm512_set1_epi32(x); }
PP_INLINE pp_vec pp_to_floats(pp_ints v) { return _mm512_maskz_cvtepi32_ps(PP_ALL_LANES, (__m512i)v); }

PP_INLINE pp_ints pp_dot(pp_ints sums, pp_ints x, pp_ints w) {
#if defined(__AVX512VNNI__)
    return (pp_ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)x, (__m512i)w);
#elif defined(__AVX512BW__)
    const __m512i pairs = _mm512_maddubs_epi16((__m512i)x, (__m512i)w);
    return (pp_ints)_mm512_add_epi32((__m512i)sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#else
    __m256i inputs[2], weights[2];
    memcpy(inputs, &x, sizeof x);
    memcpy(weights, &w, sizeof w);
    PP_UNROLL for (int i = 0; i < 2; i++)
        inputs[i] = _mm256_madd_epi16(_mm256_maddubs_epi16(inputs[i], weights[i]), _mm256_set1_epi16(1));
    memcpy(&x, inputs, sizeof x);
    return (pp_ints)_mm512_add_epi32((__m512i)sums, (__m512i)x);
#endif
}

PP_INLINE void pp_store_low_bytes(uint8_t *p, pp_vec v) {
    const __m128i bytes = _mm512_maskz_cvtepi32_epi8(PP_ALL_LANES, _mm512_castps_si512(v));
    memcpy(p, &bytes, sizeof bytes);
}

PP_INLINE float pp_highest(pp_vec v) {
    __m128 quarter[4], high;
    memcpy(quarter, &v, sizeof quarter);
    high = _mm_max_ps(_mm_max_ps(quarter[0], quarter[1]), _mm_max_ps(quarter[2], quarter[3]));
    high = _mm_max_ps(high, _mm_movehl_ps(high, high));
    return _mm_cvtss_f32(_mm_max_ss(high, _mm_movehdup_ps(high)));
}
