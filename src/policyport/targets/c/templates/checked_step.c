{# The statements of one step that returns a status. #}
    int is_suspect;
    const int status = {{ pp }}_check_inputs(in, &is_suspect);
    if (status) return status;
{{ step }}
    return {{ PP }}_STATUS_OK;
