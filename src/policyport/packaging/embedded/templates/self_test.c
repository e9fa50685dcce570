/* Written by policyport {{ version }}. The inputs are made up, and the bounds are those of the verified policy. */
#include "{{ stem }}_self_test.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#if INT_MAX < 2147483647
#error "The policy needs a 32-bit processor."
#endif

typedef struct {
    {{ pp }}_inputs in;
    {{ pp }}_outputs low, high;
    uint8_t starts_episode;
} {{ pp }}_self_test_step;

static const {{ pp }}_self_test_step {{ pp }}_self_test_steps[{{ PP }}_SELF_TEST_STEPS] = {
{% for step in steps %}
    {{ step }}
{% endfor %}
};

{{ pp }}_self_test_result {{ pp }}_self_test({{ pp }}_state *state, {{ pp }}_outputs *out, void *workspace) {
    const {{ pp }}_self_test_result passed = {1, 0, 0, "", 0, 0, 0};
{% if spare_choices %}
    int spare_choices = {{ spare_choices }}; /* in lower precision, this many may differ from the original's */
{% endif %}
    for (int step = 0; step < {{ PP }}_SELF_TEST_STEPS; step++) {
        const {{ pp }}_self_test_step *recorded = &{{ pp }}_self_test_steps[step];
        const {{ pp }}_outputs *low = &recorded->low, *high = &recorded->high;
        if (recorded->starts_episode) {{ pp }}_reset(state);
        memset(out, 0xFF, sizeof *out); /* so that a step that is refused, and writes no output, cannot pass */
        {{ pp }}_act_with(&recorded->in, state, out, workspace);
{% for member in library.outputs %}
{% set at = member.name ~ "[i]" %}
        for (int i = 0; i < {{ member.size }}; i++) {
            if (!(low->{{ at }} <= out->{{ at }} && out->{{ at }} <= high->{{ at }})) { /* also true for NaN */
{% if spare_choices and member.dtype.kind != "f" %}
                if (spare_choices-- > 0) continue;
{% endif %}
                const {{ pp }}_self_test_result failed = {
                    0, step, i, "{{ member.name }}", (float)out->{{ at }}, (float)low->{{ at }}, (float)high->{{ at }}};
                return failed;
            }
        }
{% endfor %}
    }
    return passed;
}
