
void pp_reset(pp_state *state) {
    if (state) memset(state, 0, sizeof *state);
}

void pp_act_with(const pp_inputs *in, pp_state *state, pp_outputs *out, void *workspace) {
    (void)in, (void)state;
$step
}

void pp_act(const pp_inputs *in, pp_state *state, pp_outputs *out) {
    float workspace[PP_WORKSPACE_BYTES / sizeof(float)];
    pp_act_with(in, state, out, workspace);
}
