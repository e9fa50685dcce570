
void pp_run_with(const pp_inputs *in, pp_outputs *out, void *workspace) {
    (void)in;
$step
}

void pp_run(const pp_inputs *in, pp_outputs *out) {
    float workspace[PP_WORKSPACE_BYTES / sizeof(float)];
    pp_run_with(in, out, workspace);
}
