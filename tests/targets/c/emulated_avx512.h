/* Included first, this makes the AVX-512 path run on SIMDe's emulation of its intrinsics. */
#pragma GCC system_header
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#ifdef EMULATE_AVX_VNNI
#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#else
#define __AVX512F__ 1
#endif
#ifdef EMULATE_BW
#define __AVX512BW__ 1
#endif
#ifdef EMULATE_VNNI
#define __AVX512VNNI__ 1
#endif

/* SIMDe 0.7 lacks those that follow. */
static inline __m512 widen_halves(__m256i halves) {
    simde__m512_private floats;
    _Float16 values[16];
    __builtin_memcpy(values, &halves, sizeof values);
    for (int i = 0; i < 16; i++) floats.f32[i] = (float)values[i];
    return simde__m512_from_private(floats);
}

static inline __m128i lowest_bytes(__m512i integers) {
    simde__m128i_private bytes;
    for (int i = 0; i < 16; i++) bytes.u8[i] = (uint8_t)simde__m512i_to_private(integers).u32[i];
    return simde__m128i_from_private(bytes);
}

static inline __m512i widen_bytes(__m128i bytes) {
    simde__m512i_private wide;
    for (int i = 0; i < 16; i++) wide.i32[i] = simde__m128i_to_private(bytes).u8[i];
    return simde__m512i_from_private(wide);
}

static inline __m512 integers_to_floats(__m512i integers) {
    simde__m512_private floats;
    for (int i = 0; i < 16; i++) floats.f32[i] = (float)simde__m512i_to_private(integers).i32[i];
    return simde__m512_from_private(floats);
}

static inline __m512 load_lanes(unsigned mask, const float *p) {
    simde__m512_private v;
    for (int i = 0; i < 16; i++) v.f32[i] = mask >> i & 1 ? p[i] : 0.0f;
    return simde__m512_from_private(v);
}

static inline void store_lanes(float *p, unsigned mask, __m512 v) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) p[i] = simde__m512_to_private(v).f32[i];
}

#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#undef _mm512_maskz_cvtepu8_epi32
#undef _mm512_maskz_cvtepi32_ps
#define _mm512_maskz_loadu_ps load_lanes
#define _mm512_mask_storeu_ps store_lanes
#define _mm512_maskz_cvtepu8_epi32(mask, bytes) _mm512_maskz_mov_epi32(mask, widen_bytes(bytes))
#define _mm512_maskz_cvtepi32_ps(mask, integers) _mm512_maskz_mov_ps(mask, integers_to_floats(integers))
#undef _mm512_maskz_cvtph_ps
#undef _mm512_maskz_cvtepi32_epi8
#define _mm512_maskz_cvtph_ps(mask, halves) _mm512_maskz_mov_ps(mask, widen_halves(halves))
#define _mm512_maskz_cvtepi32_epi8(mask, integers) lowest_bytes(_mm512_maskz_mov_epi32(mask, integers))
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
