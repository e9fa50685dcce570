#pragma once
#include "vector.h"

/* Both axes of a product's `a` may be split into three, each with its own stride. So a convolution is a product whose
 * rows are (image, y, x) and whose depth is (window y, window x, channel), with no copy of the image, and a transposed
 * `a` is only another choice of strides. */
typedef struct {
    int count, stride;
} pp_axis;

PP_INLINE int pp_count(const pp_axis *axes) { return axes[0].count * axes[1].count * axes[2].count; }

PP_INLINE ptrdiff_t pp_offset(const pp_axis *axes, int i) {
    if (pp_count(axes) == axes[2].count) return (ptrdiff_t)i * axes[2].stride;
    const unsigned line = (unsigned)i / axes[2].count, image = line / axes[1].count;
    return (ptrdiff_t)(image * axes[0].stride + line % axes[1].count * axes[1].stride +
                       (unsigned)i % axes[2].count * axes[2].stride);
}
