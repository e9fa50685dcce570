{# Defines `entry`, which provides the workspace for `entry`_with. #}
{% set give = "return " if checks else "" %}
#if !defined({{ PP }}_STACK_BYTES) || {{ PP }}_WORKSPACE_BYTES <= {{ PP }}_STACK_BYTES
{{ returns }} {{ entry }}({{ parameters }}) {
    float workspace[{{ PP }}_WORKSPACE_BYTES / sizeof(float)];
    {{ give }}{{ entry }}_with({{ arguments }}, workspace);
}
#elif !defined({{ entry }})
{{ PP }}_OUTLINE {{ returns }} {{ entry }}_on_stack({{ parameters }}) {
    float workspace[{{ PP }}_WORKSPACE_BYTES / sizeof(float)];
    {{ give }}{{ entry }}_with({{ arguments }}, workspace);
}

/* The workspace is static. Only a call that overlaps another, from a second thread, takes it from the stack. */
{{ returns }} {{ entry }}({{ parameters }}) {
    static float workspace[{{ PP }}_WORKSPACE_BYTES / sizeof(float)];
    static int is_taken;
    if (__atomic_exchange_n(&is_taken, 1, __ATOMIC_ACQUIRE)) {
        {{ give }}{{ entry }}_on_stack({{ arguments }});
    } else {
        {{ "const int status = " if checks }}{{ entry }}_with({{ arguments }}, workspace);
        __atomic_store_n(&is_taken, 0, __ATOMIC_RELEASE);
{% if checks %}
        return status;
{% endif %}
    }
}
#endif
