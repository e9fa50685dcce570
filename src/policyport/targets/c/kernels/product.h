#pragma once
#include "exp.h"
#include "shares.h"
#include "tanh.h"

/* What the matrix products share. Each computes y = activation(a b + bias), where bias may be NULL.
 *
 * Constant weights are packed: cut into panels of PP_PANEL columns (the last may be narrower), which follow one
 * another, each row by row. So every instruction set streams through the same array. Any other `b` is read where it
 * lies, given the distance between its rows. It holds floats, or float16 followed by a vector's worth of zeros. */
#define PP_PANEL 64
#define PP_PACKED (-1)

enum { PP_FLOAT16 = 2, PP_FLOAT32 = 4 }; /* the bytes of a weight */
enum { PP_LINEAR, PP_RELU, PP_TANH, PP_SIGMOID, PP_ELU };

PP_INLINE int pp_panel_width(int columns, int n) {
    const int last = columns - columns % PP_PANEL; /* written so that most sizes fold to a constant */
    return last == columns || (last && n < last) ? PP_PANEL : columns - last;
}

/* Where column n of b starts, and the distance between its rows. */
PP_INLINE ptrdiff_t pp_column_start(int b_stride, int depth, int n) {
    return b_stride == PP_PACKED ? (ptrdiff_t)(n & -PP_PANEL) * depth + (n & (PP_PANEL - 1)) : n;
}

PP_INLINE int pp_row_stride(int b_stride, int columns, int n) {
    return b_stride == PP_PACKED ? pp_panel_width(columns, n) : b_stride;
}

/* The results that one task computes. */
typedef struct {
    int first_row, end_row, first_column, end_column;
} pp_block;

/* Tasks take rows where there are enough, since a thread then finds its inputs in its own cache. */
PP_INLINE pp_block pp_block_of(pp_part part, int rows, int row_unit, int columns) {
    const int by_rows = rows / row_unit >= 2 * ((columns + PP_PANEL - 1) / PP_PANEL);
    const pp_part down = by_rows ? part : pp_whole(), across = by_rows ? pp_whole() : part;
    const pp_block block = {pp_part_start(down, rows, row_unit), pp_part_end(down, rows, row_unit),
                            pp_part_start(across, columns, PP_PANEL), pp_part_end(across, columns, PP_PANEL)};
    return block;
}

/* Lanes past `count` hold finite numbers. */
PP_INLINE pp_vec pp_load_weights(const void *b, int type, ptrdiff_t at, int count) {
    return type == PP_FLOAT16 ? pp_load_halves((const uint16_t *)b + at) : pp_load_upto((const float *)b + at, count);
}

/* A hint, which reads nothing: the weights may lie past the end of the array. */
PP_INLINE void pp_prefetch(const void *b, int type, ptrdiff_t at, int count) {
#if defined(__GNUC__) && PP_LANES > 1
    PP_UNROLL for (int line = 0; line < PP_PANEL * PP_FLOAT32; line += 64)
        if (line < count * type) __builtin_prefetch((const void *)((uintptr_t)b + (uintptr_t)(at * type + line)));
#else
    (void)b, (void)type, (void)at, (void)count;
#endif
}

PP_INLINE pp_vec pp_activated(pp_vec x, int activation) {
    switch (activation) {
    case PP_RELU: return pp_relu(x);
    case PP_TANH: return pp_tanh(x);
    case PP_SIGMOID: return pp_sigmoid(x);
    case PP_ELU: return pp_elu(x);
    default: return x;
    }
}

/* In a loop over results that were just stored. That is less code than a copy for each accumulator, and its constants
 * cannot push accumulators out of their registers. */
PP_INLINE void pp_activate(float *y, int count, int activation) {
    for (int i = 0; i < count && activation != PP_LINEAR; i += PP_LANES)
        pp_store_upto(y + i, pp_activated(pp_load_upto(y + i, count - i), activation), count - i);
}

/* The kernels apply a ReLU themselves, as they store. */
PP_INLINE void pp_activate_block(float *y, int y_stride, pp_block block, int activation) {
    for (ptrdiff_t m = block.first_row; m < block.end_row && activation != PP_RELU; m++)
        pp_activate(y + m * y_stride + block.first_column, block.end_column - block.first_column, activation);
}
