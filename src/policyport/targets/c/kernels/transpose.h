#pragma once
#include "vector.h"

/* y[row][column] = x[column][row], in strips that keep both sides in the cache. */
PP_OUTLINE void pp_transpose(float *y, int y_stride, const float *x, int x_stride, int rows, int columns) {
    int column = 0;
    for (; column + 8 <= columns; column += 8) {
        for (int row = 0; row < rows; row++) {
            float strip[8];
            PP_UNROLL for (int i = 0; i < 8; i++) strip[i] = x[(ptrdiff_t)(column + i) * x_stride + row];
            memcpy(y + row * y_stride + column, strip, sizeof strip);
        }
    }
    for (column = columns - columns % 8; column < columns; column++) /* so GCC sees when none are left */
        for (int row = 0; row < rows; row++) y[row * y_stride + column] = x[column * x_stride + row];
}
