{# What precedes the entry points of every source file. #}
{% for kernel in kernels %}{{ kernel }}{% endfor %}
{% if weights %}
{% include "weights.c" %}
{% endif %}
{% for piece in constants %}{{ piece }}{% endfor %}
{% for head, body in functions %}

{{ head }} {
{{ body }}
}
{% endfor %}
{% if checks %}

/* A suspect input is legal, but may spoil what is computed from it: an infinity, or an integer outside its Box. */
{{ PP }}_INLINE int {{ pp }}_check_inputs(const {{ pp }}_inputs *in, int *is_suspect) {
{{ checks }}
}
{% endif %}
