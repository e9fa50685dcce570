{% include "program.h" %}
{% include "shared.c" %}

{{ returns }} {{ pp }}_run_with(const {{ pp }}_inputs *in, {{ pp }}_outputs *out, void *workspace) {
{% if checks %}
{% include "checked_step.c" %}
{% else %}
    (void)in;
{{ step }}
{% endif %}
}

{% include "own_workspace.c" %}
