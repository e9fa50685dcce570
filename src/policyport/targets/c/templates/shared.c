{# What precedes the entry points of every source file. #}
{% for kernel in kernels %}{{ kernel }}{% endfor %}
{% for piece in constants %}{{ piece }}{% endfor %}
{% for head, body in functions %}

{{ head }} {
{{ body }}
}
{% endfor %}
{% if checks %}

{{ PP }}_INLINE int {{ pp }}_check_inputs(const {{ pp }}_inputs *in, int *has_infinity) {
{{ checks }}
}
{% endif %}
