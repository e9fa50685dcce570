$title
#ifndef PP_H_INCLUDED
#define PP_H_INCLUDED

#include <stdint.h>

/* Flash: the constants. The code comes on top of that. */
#define PP_WEIGHT_BYTES $weight_bytes
/* RAM: the scratch space of one call. There is no heap and no mutable global. */
#define PP_WORKSPACE_BYTES $workspace_bytes

typedef struct {
$inputs
} pp_inputs;

typedef struct {
$outputs
} pp_outputs;

#ifdef __cplusplus
extern "C" {
#endif

/* Takes PP_WORKSPACE_BYTES of stack. `in` and `out` must not overlap. */
void pp_run(const pp_inputs *in, pp_outputs *out);

/* The same in the caller's PP_WORKSPACE_BYTES, which need no alignment and no particular content. */
void pp_run_with(const pp_inputs *in, pp_outputs *out, void *workspace);

#ifdef __cplusplus
}
#endif

#endif
