#pragma once
#include "product.h"

/* A convolution by Winograd's method. With 3x3 filters, a tile of 4x4 results takes 36 multiplications, not 144. With
 * 4x4 filters, a tile of 3x3 takes as many.
 *
 * A tile's 6x6 inputs and each filter are taken as polynomials, and evaluated along both axes at six points: 0, +-A,
 * +-B and infinity. At each of the 36 pairs of points, the sum over channels is a matrix product. The results are
 * interpolated from those. A tile that is one shorter along an axis does without infinity there.
 *
 * Filters are evaluated as they are needed, so that they take no more memory than in pp_gemm. They lie as
 * [columns / 16][channel][tap][16], so that they stream from memory in order.
 *
 * With the usual points 1 and 2, the rounding would be several times as large. */
#define PP_A 0.75f
#define PP_B 1.5f

typedef struct {
    int images, height, width, channels; /* of x */
    int top, left;                       /* the zeros before it */
    int y_height, y_width, columns;      /* a multiple of 32 */
    int taps, tile_height, tile_width;   /* 3 or 4 */
    int tiles_at_once, b_type, activation;
} pp_convolution;

#define PP_STRIP_WIDTH (2 * PP_LANES)
#define PP_TILE_ROWS 6
#define PP_CHANNELS_AT_ONCE 32 /* so that their filters stay in the first cache */

PP_INLINE pp_vec pp_plus_times(pp_vec a, float factor, pp_vec b) { return pp_fma(pp_splat(factor), b, a); }

PP_INLINE void pp_inputs_at_points(pp_vec *at, const pp_vec *x) {
    const float a2 = PP_A * PP_A, b2 = PP_B * PP_B;
    const pp_vec even_a = pp_plus_times(x[4], -b2, x[2]), odd_a = pp_plus_times(x[3], -b2, x[1]);
    const pp_vec even_b = pp_plus_times(x[4], -a2, x[2]), odd_b = pp_plus_times(x[3], -a2, x[1]);
    at[0] = pp_plus_times(even_a, -a2, pp_plus_times(x[2], -b2, x[0]));
    at[1] = pp_plus_times(even_a, PP_A, odd_a);
    at[2] = pp_plus_times(even_a, -PP_A, odd_a);
    at[3] = pp_plus_times(even_b, PP_B, odd_b);
    at[4] = pp_plus_times(even_b, -PP_B, odd_b);
    at[5] = pp_plus_times(pp_plus_times(x[5], -b2, x[3]), -a2, odd_a);
}

PP_INLINE void pp_taps_at_points(pp_vec *at, const pp_vec *taps, int count) {
    const float a2 = PP_A * PP_A, b2 = PP_B * PP_B;
    const pp_vec even_a = pp_plus_times(taps[0], a2, taps[2]), even_b = pp_plus_times(taps[0], b2, taps[2]);
    const pp_vec odd_a = count == 4 ? pp_plus_times(taps[1], a2, taps[3]) : taps[1];
    const pp_vec odd_b = count == 4 ? pp_plus_times(taps[1], b2, taps[3]) : taps[1];
    at[0] = taps[0];
    at[1] = pp_plus_times(even_a, PP_A, odd_a);
    at[2] = pp_plus_times(even_a, -PP_A, odd_a);
    at[3] = pp_plus_times(even_b, PP_B, odd_b);
    at[4] = pp_plus_times(even_b, -PP_B, odd_b);
    at[5] = taps[count - 1];
}

PP_INLINE void pp_interpolate(pp_vec *y, const pp_vec *at, int taps) {
    const float a2 = PP_A * PP_A, b2 = PP_B * PP_B;
    const float a = 1 / (2 * a2 * (a2 - b2)), b = 1 / (2 * b2 * (b2 - a2)); /* Lagrange's weights */
    const pp_vec even_a = pp_mul(pp_splat(a), pp_add(at[1], at[2])), even_b = pp_add(at[3], at[4]);
    const pp_vec odd_a = pp_mul(pp_splat(a * PP_A), pp_sub(at[1], at[2])), odd_b = pp_sub(at[3], at[4]);
    y[0] = pp_plus_times(pp_plus_times(even_a, b, even_b), 1 / (a2 * b2), at[0]);
    y[1] = pp_plus_times(odd_a, b * PP_B, odd_b);
    y[2] = pp_plus_times(pp_mul(pp_splat(a2), even_a), b * b2, even_b);
    y[3] = pp_plus_times(pp_plus_times(at[5], a2, odd_a), b * b2 * PP_B, odd_b);
    if (taps == 4) y[2] = pp_add(y[2], at[5]); /* infinity belongs to the last result */
}

typedef struct {
    int image, row, column;
} pp_corner;

PP_INLINE int pp_tiles_down(const pp_convolution *p) { return (p->y_height + p->tile_height - 1) / p->tile_height; }
PP_INLINE int pp_tiles_across(const pp_convolution *p) { return (p->y_width + p->tile_width - 1) / p->tile_width; }
PP_INLINE int pp_points_down(const pp_convolution *p) { return p->tile_height + p->taps - 1; }
PP_INLINE int pp_points_across(const pp_convolution *p) { return p->tile_width + p->taps - 1; }

PP_INLINE pp_corner pp_corner_of(const pp_convolution *p, int tile) {
    const int down = pp_tiles_down(p), across = pp_tiles_across(p);
    const pp_corner corner = {tile / across / down, tile / across % down * p->tile_height, tile % across * p->tile_width};
    return corner;
}

/* Both scratch arrays lie in the order in which the products read them: the evaluated inputs as
 * [chunk][point][tile][channel], and the sums as [point][tile][column]. An odd number of cache lines between two points
 * spreads them over the cache's sets. */
PP_INLINE int pp_chunk(const pp_convolution *p) { return p->channels > 16 ? PP_CHANNELS_AT_ONCE : 16; }
PP_INLINE int pp_inputs_stride(const pp_convolution *p) { return p->tiles_at_once * pp_chunk(p) | 16; }
PP_INLINE int pp_sums_stride(const pp_convolution *p) { return p->tiles_at_once * PP_STRIP_WIDTH | 16; }

PP_INLINE void pp_evaluate_inputs(float *inputs, const float *x, const float *zeros, const pp_convolution *p, int tile) {
    const pp_corner corner = pp_corner_of(p, tile);
    const float *pixels[6][6];
    for (int i = 0; i < 6; i++) {
        for (int j = 0; j < 6; j++) {
            const int row = corner.row + i - p->top, column = corner.column + j - p->left;
            const int is_inside = row >= 0 && row < p->height && column >= 0 && column < p->width;
            pixels[i][j] = is_inside ? x + ((corner.image * p->height + row) * p->width + column) * p->channels : zeros;
        }
    }
    for (int c = 0; c < p->channels; c += PP_LANES) {
        float *const to = inputs + c / pp_chunk(p) * 36 * pp_inputs_stride(p) + c % pp_chunk(p);
        pp_vec along_rows[6][6], line[6], at[6];
        for (int i = 0; i < 6; i++) {
            PP_UNROLL for (int j = 0; j < 6; j++) line[j] = pp_load_upto(pixels[i][j] + c, p->channels - c);
            pp_inputs_at_points(along_rows[i], line);
        }
        for (int j = 0; j < 6; j++) {
            PP_UNROLL for (int i = 0; i < 6; i++) line[i] = along_rows[i][j];
            pp_inputs_at_points(at, line);
            PP_UNROLL for (int i = 0; i < 6; i++) pp_store(to + (i * 6 + j) * pp_inputs_stride(p), at[i]);
        }
    }
}

PP_INLINE ptrdiff_t pp_filter_start(const pp_convolution *p, int n, int channel) {
    return ((ptrdiff_t)(n / 16) * p->channels + channel) * p->taps * p->taps * 16 + n % 16;
}

/* The strip of filters from column n, in `depth` channels from `first`, at the points of one row: [channel][point]. */
PP_INLINE void pp_evaluate_filters(float *filters, const void *b, const pp_convolution *p, int n, int first, int depth,
                                   int row) {
    const float point = row == 1 ? PP_A : row == 2 ? -PP_A : row == 3 ? PP_B : -PP_B;
    const ptrdiff_t starts[2] = {pp_filter_start(p, n, first), pp_filter_start(p, n + PP_LANES, first)};
    for (int c = 0; c < depth; c++, filters += 6 * PP_STRIP_WIDTH) {
        PP_UNROLL for (int half = 0; half < 2; half++) {
            pp_vec taps[4], at[6];
            PP_UNROLL for (int j = 0; j < 4; j++) {
                if (j == p->taps) break;
                const ptrdiff_t top = starts[half] + (c * p->taps * p->taps + j) * 16, down = p->taps * 16;
                taps[j] = pp_load_weights(b, p->b_type, row == 0 ? top : top + (p->taps - 1) * down, PP_LANES);
                PP_UNROLL for (int i = 2; i >= 0; i--)
                    if (i < p->taps - 1 && row != 0 && row != 5)
                        taps[j] = pp_plus_times(pp_load_weights(b, p->b_type, top + i * down, PP_LANES), point, taps[j]);
            }
            pp_taps_at_points(at, taps, p->taps);
            PP_UNROLL for (int j = 0; j < 6; j++) pp_store(filters + j * PP_STRIP_WIDTH + half * PP_LANES, at[j]);
        }
    }
}

/* Adds `depth` channels to the sums of `height` tiles at one point. */
PP_INLINE void pp_add_at_point(float *sums, const float *inputs, const float *filters, int tile_stride, int depth,
                               int is_first, int height) {
    pp_vec total[PP_TILE_ROWS][2];
    PP_UNROLL for (int r = 0; r < PP_TILE_ROWS; r++) {
        PP_UNROLL for (int j = 0; j < 2; j++)
            total[r][j] = is_first || r >= height ? pp_splat(0.0f) : pp_load(sums + r * PP_STRIP_WIDTH + j * PP_LANES);
    }
    PP_PAIRS for (int c = 0; c < depth; c++, filters += 6 * PP_STRIP_WIDTH) {
        const pp_vec weights[2] = {pp_load(filters), pp_load(filters + PP_LANES)};
        PP_UNROLL for (int r = 0; r < PP_TILE_ROWS; r++) {
            PP_UNROLL for (int j = 0; j < 2; j++)
                if (r < height) total[r][j] = pp_fma(pp_splat(inputs[r * tile_stride + c]), weights[j], total[r][j]);
        }
    }
    PP_UNROLL for (int r = 0; r < PP_TILE_ROWS; r++) {
        PP_UNROLL for (int j = 0; j < 2; j++)
            if (r < height) pp_store(sums + r * PP_STRIP_WIDTH + j * PP_LANES, total[r][j]);
    }
}

PP_INLINE ptrdiff_t pp_tile_start(const pp_convolution *p, pp_corner corner) {
    return (((ptrdiff_t)corner.image * p->y_height + corner.row) * p->y_width + corner.column) * p->columns;
}

/* A strip of a tile's results, so that storing them does not wait for memory. */
PP_INLINE void pp_prefetch_tile(const float *y, const pp_convolution *p, int tile) {
    const ptrdiff_t start = pp_tile_start(p, pp_corner_of(p, tile));
    PP_UNROLL for (int i = 0; i < 16; i++)
        if (i / 4 < p->tile_height && i % 4 < p->tile_width)
            pp_prefetch(y, PP_FLOAT32, start + (i / 4 * p->y_width + i % 4) * p->columns, PP_STRIP_WIDTH);
}

/* One vector of a tile's results, from column n. */
PP_INLINE void pp_store_tile(float *y, const float *sums, const float *bias, const pp_convolution *p, pp_corner corner,
                             int n) {
    const pp_vec offset = bias ? pp_load(bias + n) : pp_splat(0.0f);
    pp_vec along_rows[6][4], line[6], results[4];
    y += pp_tile_start(p, corner) + n;
    PP_UNROLL for (int i = 0; i < 6; i++) {
        if (i == pp_points_down(p)) break;
        PP_UNROLL for (int j = 0; j < 6; j++)
            line[j] = j < pp_points_across(p) ? pp_load(sums + (i * 6 + j) * pp_sums_stride(p)) : pp_splat(0.0f);
        pp_interpolate(along_rows[i], line, p->taps);
    }
    PP_UNROLL for (int j = 0; j < 4; j++) {
        if (j == p->tile_width || corner.column + j == p->y_width) break;
        PP_UNROLL for (int i = 0; i < 6; i++) line[i] = i < pp_points_down(p) ? along_rows[i][j] : pp_splat(0.0f);
        pp_interpolate(results, line, p->taps);
        PP_UNROLL for (int i = 0; i < 4; i++)
            if (i < p->tile_height && corner.row + i < p->y_height)
                pp_store(y + (i * p->y_width + j) * p->columns, pp_activated(pp_add(results[i], offset), p->activation));
    }
}

/* The sums of `count` tiles in the strip from column n. `rest` is the constant that a last, short block has. */
PP_INLINE void pp_sum_channels(float *sums, const float *inputs, float *filters, const void *b, const pp_convolution *p,
                               int count, int rest, int n) {
    const int chunk = pp_chunk(p);
    const int points = pp_points_down(p) * pp_points_across(p), share = (p->taps * p->taps * chunk + points - 1) / points * 16;
    for (int c = 0; c < p->channels; c += chunk, inputs += 36 * pp_inputs_stride(p)) {
        const int depth = p->channels % chunk ? pp_least(chunk, p->channels - c) : chunk;
        for (int point = 0; point < points; point++) {
            const int row = point / pp_points_across(p), column = point % pp_points_across(p);
            const float *const evaluated = filters + column * PP_STRIP_WIDTH;
            const float *from = inputs + (row * 6 + column) * pp_inputs_stride(p);
            float *to = sums + (row * 6 + column) * pp_sums_stride(p);
            int left = count;
            if (column == 0) {
                if (row == 0) pp_evaluate_filters(filters, b, p, n, c, depth, 0);
                else if (row == 5) pp_evaluate_filters(filters, b, p, n, c, depth, 5);
                else pp_evaluate_filters(filters, b, p, n, c, depth, row);
            }
            /* This point's share of the next chunk's filters */
            for (int half = 0; half < PP_STRIP_WIDTH; half += 16) {
                const ptrdiff_t next = pp_filter_start(p, n + half, c + depth) + point * share;
                for (int i = 0; i < share; i += 16) pp_prefetch(b, p->b_type, next + i, 16);
            }
            for (; left >= PP_TILE_ROWS; left -= PP_TILE_ROWS) {
                pp_add_at_point(to, from, evaluated, chunk, depth, c == 0, PP_TILE_ROWS);
                from += PP_TILE_ROWS * chunk, to += PP_TILE_ROWS * PP_STRIP_WIDTH;
            }
            if (rest && left) pp_add_at_point(to, from, evaluated, chunk, depth, c == 0, rest);
        }
    }
}

/* Inlined into one function for each shape, in which `p` is a constant. */
PP_INLINE void pp_winograd(float *y, const float *x, const void *b, const float *bias, float *scratch, pp_part part,
                           const pp_convolution *p) {
    const int tiles = p->images * pp_tiles_down(p) * pp_tiles_across(p);
    const pp_block own = pp_block_of(part, tiles, PP_TILE_ROWS, p->columns);
    const int chunks = (p->channels + pp_chunk(p) - 1) / pp_chunk(p);
    float *const zeros = scratch, *const filters = zeros + chunks * pp_chunk(p);
    float *const sums = filters + 6 * PP_CHANNELS_AT_ONCE * PP_STRIP_WIDTH, *const inputs = sums + 36 * pp_sums_stride(p);
    memset(zeros, 0, p->channels * sizeof *zeros);
    for (int start = own.first_row; start < own.end_row; start += p->tiles_at_once) {
        const int count = pp_least(p->tiles_at_once, own.end_row - start);
        for (int tile = 0; tile < count && own.first_column < own.end_column; tile++)
            pp_evaluate_inputs(inputs + tile * pp_chunk(p), x, zeros, p, start + tile);
        for (int n = own.first_column; n < own.end_column; n += PP_STRIP_WIDTH) {
            pp_sum_channels(sums, inputs, filters, b, p, count, tiles % PP_TILE_ROWS, n);
            for (int tile = 0; tile < count; tile++) {
                const pp_corner corner = pp_corner_of(p, start + tile);
                pp_prefetch_tile(y + n, p, start + tile + 2);
                for (int lane = 0; lane < PP_STRIP_WIDTH; lane += PP_LANES)
                    pp_store_tile(y, sums + tile * PP_STRIP_WIDTH + lane, bias, p, corner, n + lane);
            }
        }
    }
}
