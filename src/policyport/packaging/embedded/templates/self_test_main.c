/* The self-test as a program, for a system that has printf. */
#include <stdio.h>

#include "{{ stem }}_self_test.h"

static {{ pp }}_state state;
static {{ pp }}_outputs out;
static uint8_t workspace[{{ PP }}_WORKSPACE_BYTES];

int main(void) {
    const {{ pp }}_self_test_result result = {{ pp }}_self_test(&state, &out, workspace);
    if (result.passed) {
        printf("The self-test passed all %d steps.\n", {{ PP }}_SELF_TEST_STEPS);
        return 0;
    }
    printf("The self-test FAILED at step %d: %s[%d] is %g, but the original gave %g to %g.\n", result.step,
           result.output, result.index, (double)result.value, (double)result.low, (double)result.high);
    return 1;
}
