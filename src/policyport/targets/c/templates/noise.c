void {{ pp }}_seed({{ pp }}_random *random, uint64_t seed) {
    random->counter = seed;
}

void {{ pp }}_draw_noise({{ pp }}_inputs *in, {{ pp }}_random *random) {
{% for member in noise %}
    {{ pp }}_fill_{{ member.noise }}(in->{{ member.name }}, {{ member.size }}, &random->counter);
{% endfor %}
}
