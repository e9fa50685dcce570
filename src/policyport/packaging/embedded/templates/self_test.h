/* Replays made-up steps, to check this board and this compiler. */
#ifndef {{ PP }}_SELF_TEST_H_INCLUDED
#define {{ PP }}_SELF_TEST_H_INCLUDED

#include "{{ stem }}.h"

#define {{ PP }}_SELF_TEST_STEPS {{ steps | length }}

/* If `passed` is zero, then at `step`, `output`[`index`] was `value`, and not between `low` and `high`. */
typedef struct {
    int passed, step, index;
    const char *output;
    float value, low, high;
} {{ pp }}_self_test_result;

#ifdef __cplusplus
extern "C" {
#endif

/* Borrows the buffers that you give to {{ pp }}_act_with. Call {{ pp }}_reset afterwards. */
{{ pp }}_self_test_result {{ pp }}_self_test({{ pp }}_state *state, {{ pp }}_outputs *out, void *workspace);

#ifdef __cplusplus
}
#endif

#endif
