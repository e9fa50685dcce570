
void pp_act_batch(const pp_inputs *in, pp_state *state, pp_outputs *out, size_t rows, void *workspace) {
    for (size_t row = 0; row < rows; row++) pp_act_with(in + row, state ? state + row : NULL, out + row, workspace);
}
