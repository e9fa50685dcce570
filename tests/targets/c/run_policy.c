/* Replays episodes. Each step on standard input is a byte, which is 1 at an episode's start, and a struct of inputs.
 * Writes the outputs of policy_act for every step, and then those of policy_act_batch for all steps at once. */
#include <stdio.h>
#include <stdlib.h>

#include "policy.h"

#define MAX_STEPS 256

int main(void) {
    policy_inputs *in = (policy_inputs *)calloc(MAX_STEPS, sizeof *in);
    policy_state *before = (policy_state *)calloc(MAX_STEPS, sizeof *before);
    policy_outputs *out = (policy_outputs *)calloc(MAX_STEPS, sizeof *out);
    policy_state *state = (policy_state *)calloc(1, sizeof *state);
    size_t steps = 0;
    for (int start; steps < MAX_STEPS && (start = getchar()) != EOF; steps++) {
        if (fread(in + steps, sizeof *in, 1, stdin) != 1) return 1;
        if (start) policy_reset(state);
        before[steps] = *state;
        policy_act(in + steps, state, out);
        fwrite(out, sizeof *out, 1, stdout);
    }
    policy_act_batch(in, before, out, steps, malloc(POLICY_BATCH_WORKSPACE_BYTES));
    fwrite(out, sizeof *out, steps, stdout);
    return 0;
}
