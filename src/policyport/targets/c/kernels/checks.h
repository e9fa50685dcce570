#pragma once
#include "vector.h"

/* Floats are judged by their bits, since -ffast-math lets a compiler assume that none is NaN or infinite. */
enum { PP_HAS_NAN = 1, PP_HAS_PLUS_INFINITY = 2, PP_HAS_MINUS_INFINITY = 4 };

#if defined(__GNUC__) && PP_LANES > 1
typedef uint32_t pp_words __attribute__((vector_size(4 * PP_LANES)));
#else
typedef uint32_t pp_words;
#endif

PP_INLINE int pp_are_finite(const float *x, int count) {
    uint32_t bits, endless = 0;
    for (int i = 0; i < count; i++) {
        memcpy(&bits, x + i, sizeof bits);
        endless |= (bits & 0x7FFFFFFFu) + 0x00800000u; /* which carries into the top bit from infinity on */
    }
    return !(endless >> 31);
}

/* Zero if all `count` floats are finite, and otherwise what they hold. Beside a NaN, only PP_HAS_NAN counts. */
PP_INLINE int pp_scan(const float *x, int count) {
    enum { width = sizeof(pp_words) / sizeof(uint32_t) };
    uint32_t lanes[width], found = 0;
    pp_words bits, beyond, plus, minus;
#if defined(__GNUC__)
    __asm__("" : "+r"(x)); /* or the compiler may know that the bits are those of a float that it computed */
#endif
    if (count < width && pp_are_finite(x, count)) return 0; /* padding so few to a vector would stall its load */
    memset(&bits, 0, sizeof bits);
    beyond = plus = minus = bits;
    for (int i = 0; i < count; i += width) {
        if (count >= width) memcpy(&bits, x + pp_least(i, count - width), sizeof bits); /* the last may overlap */
        else memcpy(&bits, x, (size_t)count * sizeof *x);
        /* These sums carry into the top bit: the first from infinity on, and the second beyond it. */
        const pp_words size = bits & 0x7FFFFFFFu, endless = size + 0x00800000u;
        beyond |= size + 0x007FFFFFu, plus |= endless & ~bits, minus |= endless & bits;
    }
    bits = beyond >> 31 | plus >> 31 << 1 | minus >> 31 << 2;
    memcpy(lanes, &bits, sizeof bits);
    for (int i = 0; i < width; i++) found |= lanes[i];
    return (int)found;
}

/* Whether one of `count` runs of floats holds an infinity that it must not. A run is its start, its length, and the
 * infinities that it refuses. `found` is what all the floats together hold. */
PP_OUTLINE int pp_is_outside(const float *x, int found, const int32_t (*runs)[3], int count) {
    for (int i = 0; i < count; i++)
        if (found & runs[i][2] && pp_scan(x + runs[i][0], runs[i][1]) & runs[i][2]) return 1;
    return 0;
}
