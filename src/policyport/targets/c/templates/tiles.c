
/* The same step for up to $tile rows at once, so that each weight is read once for all of them. */
static void pp_act_tile(const pp_inputs *in, pp_state *state, pp_outputs *out, int rows, void *workspace) {
    (void)in, (void)state;
$tile_step
}

void pp_act_batch(const pp_inputs *in, pp_state *state, pp_outputs *out, size_t rows, void *workspace) {
    size_t row = 0;
    while (rows - row > $tile / 3) { /* a tile that is mostly empty is slower than its rows one by one */
        const size_t count = rows - row < $tile ? rows - row : $tile;
        pp_act_tile(in + row, state ? state + row : NULL, out + row, (int)count, workspace);
        row += count;
    }
    for (; row < rows; row++) pp_act_with(in + row, state ? state + row : NULL, out + row, workspace);
}
