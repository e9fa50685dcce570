{{ title }}
#ifndef {{ PP }}_H_INCLUDED
#define {{ PP }}_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

{% if id %}
/* As in policy.json. Write it into your logs as policy_id, so that they say which policy ran. */
#define {{ PP }}_ID {{ id }}

{% endif %}
/* Flash: the constants that one step reads. The code comes on top of that. */
#define {{ PP }}_WEIGHT_BYTES {{ weight_bytes }}
/* RAM: the scratch space of one step, and of {{ pp }}_act_batch for any number of rows. There is no heap, and
 * threads need only their own structs and workspace. */
#define {{ PP }}_WORKSPACE_BYTES {{ workspace_bytes }}
#define {{ PP }}_BATCH_WORKSPACE_BYTES {{ batch_workspace_bytes }}
/* The most threads that {{ pp }}_act_on can use, and what each after the first adds to either workspace. */
#define {{ PP }}_MOST_THREADS {{ most_tasks }}
#define {{ PP }}_THREAD_BYTES {{ thread_bytes }}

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

/* The caller's threads. parallel_for calls task(data, i) once for each i below `tasks`, in any order and on any
 * threads, and returns when all have. `tasks` is at most `count`. */
typedef void {{ pp }}_task(void *data, int i);
typedef struct {
    int count;
    void (*parallel_for)(void *context, {{ pp }}_task *task, void *data, int tasks);
    void *context;
} {{ pp }}_threads;

/* {{ pp }}_act_with and {{ pp }}_act_batch on `threads`, which may be NULL. The results are the same, bit for bit. */
int {{ pp }}_act_on(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, void *workspace, const {{ pp }}_threads *threads);
int {{ pp }}_act_batch_on(const {{ pp }}_inputs *in, {{ pp }}_state *state, {{ pp }}_outputs *out, size_t rows, void *workspace, const {{ pp }}_threads *threads);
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
