{% include "program.h" %}
{% include "shared.c" %}

void {{ pp }}_run_with(const {{ pp }}_inputs *in, {{ pp }}_outputs *out, void *workspace) {
    (void)in;
{{ step }}
}

{% with entry = pp ~ "_run", arguments = "in, out", parameters = "const %s_inputs *in, %s_outputs *out" % (pp, pp) %}
{% include "own_workspace.c" %}
{% endwith %}
