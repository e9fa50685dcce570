#pragma once
#include "shares.h"

/* y[row][column] = x[column][row], in strips that keep both sides in the cache. Tasks share the columns. */
PP_OUTLINE void pp_transpose(float *y, int y_stride, const float *x, int x_stride, int rows, int columns, pp_part part) {
    const int end = pp_part_end(part, columns, 16), whole = end - end % 8;
    for (int column = pp_part_start(part, columns, 16); column < whole; column += 8) {
        for (int row = 0; row < rows; row++) {
            float strip[8];
            PP_UNROLL for (int i = 0; i < 8; i++) strip[i] = x[(ptrdiff_t)(column + i) * x_stride + row];
            memcpy(y + row * y_stride + column, strip, sizeof strip);
        }
    }
    for (int column = whole; column < end; column++)
        for (int row = 0; row < rows; row++) y[row * y_stride + column] = x[column * x_stride + row];
}
