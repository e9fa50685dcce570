{% with controller = "" %}
{% include "policy.h" %}
{% endwith %}
{% include "shared.c" %}

void {{ pp }}_reset({{ pp }}_state *state) {
    if (state) memset(state, 0, sizeof *state);
}

{% set is_shared = most_tasks > 1 %}
int {{ pp }}_act_with(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, void *workspace) {
{% if is_shared %}
    return {{ pp }}_act_on(in, state, out, workspace, NULL);
{% else %}
    (void)state;
{% include "checked_step.c" %}
{% endif %}
}

int {{ pp }}_act_on(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, void *workspace, const {{ pp }}_threads *threads) {
{% if is_shared %}
    (void)state;
{% include "checked_step.c" %}
{% else %}
    (void)threads; /* no part of this policy is large enough to share */
    return {{ pp }}_act_with(in, state, out, workspace);
{% endif %}
}

{% include "own_workspace.c" %}
{% if noise %}

{% include "noise.c" %}
{% endif %}
{% if tile %}

/* The same step for up to {{ tile }} rows at once, so that each weight is read once for all of them. */
static int {{ pp }}_act_tile(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, int rows, void *workspace) {
    int8_t statuses[{{ tile }}];
    int first = {{ PP }}_STATUS_OK;
    (void)state;
    for (int row = 0; row < rows; row++) {
        int is_suspect;
        statuses[row] = (int8_t){{ pp }}_check_inputs(in + row, &is_suspect);
{% if checks_suspects %}
        if (!statuses[row] && is_suspect) statuses[row] = -1; /* only a step of its own looks further */
{% endif %}
    }
{{ tile_step }}

    for (int row = 0; row < rows; row++) {
{% if checks_suspects %}
        if (statuses[row] < 0) statuses[row] = (int8_t){{ pp }}_act_with(in + row, state ? state + row : NULL, out + row, workspace);
{% endif %}
        if (!first) first = statuses[row];
    }
    return first;
}
{% endif %}

int {{ pp }}_act_batch(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, size_t rows, void *workspace) {
    return {{ pp }}_act_batch_on(in, state, out, rows, workspace, NULL);
}

int {{ pp }}_act_batch_on(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, size_t rows, void *workspace, const {{ pp }}_threads *threads) {
    int first = {{ PP }}_STATUS_OK;
    size_t row = 0;
{% if tile %}
    while (rows - row > {{ tile }} / 3) { /* a tile that is mostly empty is slower than its rows one by one */
        const size_t count = rows - row < {{ tile }} ? rows - row : {{ tile }};
        const int status = {{ pp }}_act_tile(in + row, state ? state + row : NULL, out + row, (int)count, workspace);
        if (!first) first = status;
        row += count;
    }
{% endif %}
    for (; row < rows; row++) {
        const int status = {{ pp }}_act_on(in + row, state ? state + row : NULL, out + row, workspace, threads);
        if (!first) first = status;
    }
    return first;
}
