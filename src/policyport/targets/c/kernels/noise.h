#pragma once
#include "vector.h"

/* SplitMix64, by Steele, Lea and Flood: a counter, scrambled. */
PP_INLINE uint64_t pp_next_bits(uint64_t *counter) {
    uint64_t bits = *counter += 0x9E3779B97F4A7C15u;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBu;
    return bits ^ (bits >> 31);
}

/* A float holds 24 bits exactly, so this stays below 1. */
PP_INLINE float pp_fraction(uint64_t bits) {
    return (float)(int32_t)(bits & 0xFFFFFFu) * (1.0f / 16777216.0f);
}

PP_INLINE void pp_fill_uniform(float *noise, int count, uint64_t *counter) {
    for (int i = 0; i < count; i++) noise[i] = pp_fraction(pp_next_bits(counter));
}

/* Box and Muller's transform makes two at a time. */
PP_INLINE void pp_fill_normal(float *noise, int count, uint64_t *counter) {
    for (int i = 0; i < count; i += 2) {
        const uint64_t bits = pp_next_bits(counter);
        const float radius = sqrtf(-2.0f * logf(1.0f - pp_fraction(bits >> 32)));
        const float angle = 6.28318531f * pp_fraction(bits);
        noise[i] = radius * cosf(angle);
        if (i + 1 < count) noise[i + 1] = radius * sinf(angle);
    }
}
