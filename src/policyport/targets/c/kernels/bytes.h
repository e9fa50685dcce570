#pragma once

/* Large arrays are spelled as the bytes of their numbers, which compilers read ten times faster than decimals. */
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The weights in this file are little-endian."
#endif

#if defined(__GNUC__)
#define PP_LONG_STRING __extension__
#else
#define PP_LONG_STRING
#endif
