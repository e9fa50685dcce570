#include "policy.c"

static char workspace[POLICY_WORKSPACE_BYTES];

/* One step for each of `rows` structs. The host keeps them in pages that it adds to the memory. */
__attribute__((export_name("step"))) void step(const policy_inputs *in, void *state, policy_outputs *out, size_t rows) {
    for (size_t row = 0; row < rows; row++)
{% if is_policy %}
        policy_act_with(in + row, (policy_state *)state + row, out + row, workspace);
{% else %}
        policy_run_with(in + row, out + row, workspace);
{% endif %}
}
