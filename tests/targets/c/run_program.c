/* Runs a program on each struct of inputs on standard input. Everything lies on the heap at its exact size, so that
 * a sanitizer sees any step past it, and the workspace starts misaligned and full of NaN. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "policy.h"

int main(void) {
#ifdef THROUGH_FILES
    if (!freopen("stdin", "rb", stdin) || !freopen("stdout", "wb", stdout)) return 1;
#endif
    policy_inputs *in = (policy_inputs *)malloc(sizeof *in);
    policy_outputs *out = (policy_outputs *)malloc(sizeof *out);
    char *workspace = (char *)malloc(1 + POLICY_WORKSPACE_BYTES);
    while (fread(in, sizeof *in, 1, stdin) == 1) {
        memset(workspace, 0xFF, 1 + POLICY_WORKSPACE_BYTES);
        memset(out, 0xFF, sizeof *out);
        policy_run_with(in, out, workspace + 1);
        fwrite(out, sizeof *out, 1, stdout);
    }
    return 0;
}
