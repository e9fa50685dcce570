$title
#ifndef PP_H_INCLUDED
#define PP_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

/* Flash: the constants that one step reads. The code comes on top of that. */
#define PP_WEIGHT_BYTES $weight_bytes
/* RAM: the scratch space of one step, and of pp_act_batch for any number of rows. There is no heap and no
 * mutable global, so threads need only their own structs and workspace. */
#define PP_WORKSPACE_BYTES $workspace_bytes
#define PP_BATCH_WORKSPACE_BYTES $batch_workspace_bytes

typedef struct {
$inputs
} pp_inputs;

/* What the policy remembers between steps. All zeros is the start of an episode. */
typedef struct {
$state
} pp_state;

typedef struct {
$outputs
} pp_outputs;

#ifdef __cplusplus
extern "C" {
#endif

/* Starts an episode. */
void pp_reset(pp_state *state);

/* One step. Updates `state`, which may be NULL if the policy has none. Takes PP_WORKSPACE_BYTES of stack. */
void pp_act(const pp_inputs *in, pp_state *state, pp_outputs *out);

/* The same in the caller's PP_WORKSPACE_BYTES, which need no alignment and no particular content. */
void pp_act_with(const pp_inputs *in, pp_state *state, pp_outputs *out, void *workspace);

/* One step for each of `rows` independent episodes, given as arrays of structs, in PP_BATCH_WORKSPACE_BYTES. */
void pp_act_batch(const pp_inputs *in, pp_state *state, pp_outputs *out, size_t rows, void *workspace);

#ifdef __cplusplus
}
#endif

#endif
