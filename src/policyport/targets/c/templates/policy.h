{{ title }}
#ifndef {{ PP }}_H_INCLUDED
#define {{ PP }}_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

/* Flash: the constants that one step reads. The code comes on top of that. */
#define {{ PP }}_WEIGHT_BYTES {{ weight_bytes }}
/* RAM: the scratch space of one step, and of {{ pp }}_act_batch for any number of rows. There is no heap, and
 * threads need only their own structs and workspace. */
#define {{ PP }}_WORKSPACE_BYTES {{ workspace_bytes }}
#define {{ PP }}_BATCH_WORKSPACE_BYTES {{ batch_workspace_bytes }}

{% include "statuses.h" %}

typedef struct {
{{ inputs }}
} {{ pp }}_inputs;

/* What the policy remembers between steps. All zeros is the start of an episode. */
typedef struct {
{{ state }}
} {{ pp }}_state;

typedef struct {
{{ outputs }}
} {{ pp }}_outputs;

#ifdef __cplusplus
extern "C" {
#endif

/* Starts an episode. */
void {{ pp }}_reset({{ pp }}_state *state);

/* One step, in the caller's {{ PP }}_WORKSPACE_BYTES, which need no alignment and no particular content. Updates
 * `state`, which may be NULL if the policy has none. Returns a status. */
int {{ pp }}_act_with(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, void *workspace);

{% include "own_workspace.h" %}

/* One step for each of `rows` independent episodes, given as arrays of structs, in {{ PP }}_BATCH_WORKSPACE_BYTES.
 * A refused row is left as it was, and the others take their step. Returns the status of the first refused row. */
int {{ pp }}_act_batch(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, size_t rows, void *workspace);
{% if noise %}

{% include "noise.h" %}
{% endif %}

#ifdef __cplusplus
}
#endif

#endif
{% if controller %}

#ifndef {{ PP }}_ROBOT_H_INCLUDED
#define {{ PP }}_ROBOT_H_INCLUDED

{{ controller }}

#endif
{% endif %}
