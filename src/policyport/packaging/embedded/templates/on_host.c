{# The library as one file, with an entry point for Python. #}
#define {{ PP }}_PORTABLE
{{ code }}
{{ pp }}_self_test_result policyport_run_self_test(void) {
    static {{ pp }}_state state;
    static {{ pp }}_outputs out;
    static uint8_t workspace[{{ PP }}_WORKSPACE_BYTES];
    return {{ pp }}_self_test(&state, &out, workspace);
}
