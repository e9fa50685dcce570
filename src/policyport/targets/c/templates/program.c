{% include "program.h" %}
{% include "shared.c" %}

void {{ pp }}_run_with(const {{ pp }}_inputs *in, {{ pp }}_outputs *out, void *workspace) {
    (void)in;
{{ step }}
}

#ifdef {{ PP }}_WORKSPACE_STORAGE
void {{ pp }}_run(const {{ pp }}_inputs *in, {{ pp }}_outputs *out) {
    {{ PP }}_WORKSPACE_STORAGE float workspace[{{ PP }}_WORKSPACE_BYTES / sizeof(float)];
    {{ pp }}_run_with(in, out, workspace);
}
#endif
