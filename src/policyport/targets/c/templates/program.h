{{ title }}
#ifndef {{ PP }}_H_INCLUDED
#define {{ PP }}_H_INCLUDED

#include <stdint.h>

/* Flash: the constants. The code comes on top of that. */
#define {{ PP }}_WEIGHT_BYTES {{ weight_bytes }}
/* RAM: the scratch space of one call. There is no heap. */
#define {{ PP }}_WORKSPACE_BYTES {{ workspace_bytes }}
{% if checks %}

{% include "statuses.h" %}
{% endif %}

typedef struct {
{{ inputs }}
} {{ pp }}_inputs;

typedef struct {
{{ outputs }}
} {{ pp }}_outputs;

#ifdef __cplusplus
extern "C" {
#endif

/* Runs in the caller's {{ PP }}_WORKSPACE_BYTES, which need no alignment and no particular content. `in` and `out`
 * must not overlap. */
{{ returns }} {{ pp }}_run_with(const {{ pp }}_inputs *in, {{ pp }}_outputs *out, void *workspace);

{% include "own_workspace.h" %}

#ifdef __cplusplus
}
#endif

#endif
