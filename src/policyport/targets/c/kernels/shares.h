#pragma once
#include "vector.h"

/* A large step is cut into tasks, which write different results. Each result is computed the same way whatever the
 * cut, so it does not depend on the number of threads. */
typedef struct {
    int index, count;
} pp_part;

PP_INLINE pp_part pp_whole(void) {
    const pp_part all = {0, 1};
    return all;
}

/* Where a part of `length` items starts and ends, if they are dealt out `unit` at a time. */
PP_INLINE int pp_part_start(pp_part part, int length, int unit) {
    return (int)((int64_t)((length + unit - 1) / unit) * part.index / part.count) * unit;
}

PP_INLINE int pp_part_end(pp_part part, int length, int unit) {
    part.index++;
    return part.index == part.count ? length : pp_part_start(part, length, unit);
}
