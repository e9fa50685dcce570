{# What precedes the entry points of every source file. #}
{% for kernel in kernels %}{{ kernel }}{% endfor %}
{% for piece in constants %}{{ piece }}{% endfor %}
{% for head, body in functions %}

{{ head }} {
{{ body }}
}
{% endfor %}
