#include "policy.c"

static char workspace[POLICY_WORKSPACE_BYTES];

/* One step for each of `rows` structs. The host keeps them in pages that it adds to the memory. */
{% if is_checked %}
__attribute__((export_name("step"))) int step(const policy_inputs *in, void *state, policy_outputs *out, size_t rows) {
    int first = POLICY_STATUS_OK; /* the status of the first refused row */
    for (size_t row = 0; row < rows; row++) {
{% if is_policy %}
        const int status = policy_act_with(in + row, (policy_state *)state + row, out + row, workspace);
{% else %}
        const int status = policy_run_with(in + row, out + row, workspace);
{% endif %}
        if (!first) first = status;
    }
    return first;
}
{% else %}
__attribute__((export_name("step"))) void step(const policy_inputs *in, void *state, policy_outputs *out, size_t rows) {
    for (size_t row = 0; row < rows; row++) policy_run_with(in + row, out + row, workspace);
}
{% endif %}
