{% with controller = "" %}
{% include "policy.h" %}
{% endwith %}
{% include "shared.c" %}

void {{ pp }}_reset({{ pp }}_state *state) {
    if (state) memset(state, 0, sizeof *state);
}

void {{ pp }}_act_with(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, void *workspace) {
    (void)in, (void)state;
{{ step }}
}

{% with entry = pp ~ "_act", arguments = "in, state, out",
        parameters = "const %s_inputs *in, %s_state *state, %s_outputs *out" % (pp, pp, pp) %}
{% include "own_workspace.c" %}
{% endwith %}
{% if tile %}

/* The same step for up to {{ tile }} rows at once, so that each weight is read once for all of them. */
static void {{ pp }}_act_tile(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, int rows, void *workspace) {
    (void)in, (void)state;
{{ tile_step }}
}

void {{ pp }}_act_batch(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, size_t rows, void *workspace) {
    size_t row = 0;
    while (rows - row > {{ tile }} / 3) { /* a tile that is mostly empty is slower than its rows one by one */
        const size_t count = rows - row < {{ tile }} ? rows - row : {{ tile }};
        {{ pp }}_act_tile(in + row, state ? state + row : NULL, out + row, (int)count, workspace);
        row += count;
    }
    for (; row < rows; row++) {{ pp }}_act_with(in + row, state ? state + row : NULL, out + row, workspace);
}
{% else %}

void {{ pp }}_act_batch(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, size_t rows, void *workspace) {
    for (size_t row = 0; row < rows; row++) {{ pp }}_act_with(in + row, state ? state + row : NULL, out + row, workspace);
}
{% endif %}
