{# The statements of one step that returns a status. #}
    int has_infinity;
    const int status = {{ pp }}_check_inputs(in, &has_infinity);
    if (status) return status;
{{ step }}
    return {{ PP }}_STATUS_OK;
