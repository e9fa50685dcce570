{{ title }}
#ifndef {{ PP }}_H_INCLUDED
#define {{ PP }}_H_INCLUDED

#include <stdint.h>

/* Flash: the constants. The code comes on top of that. */
#define {{ PP }}_WEIGHT_BYTES {{ weight_bytes }}
/* RAM: the scratch space of one call. There is no heap. */
#define {{ PP }}_WORKSPACE_BYTES {{ workspace_bytes }}

typedef struct {
{{ inputs }}
} {{ pp }}_inputs;

typedef struct {
{{ outputs }}
} {{ pp }}_outputs;

#ifdef __cplusplus
extern "C" {
#endif

/* Takes {{ PP }}_WORKSPACE_BYTES of stack; but on a device or in WebAssembly, a workspace over
 * {{ PP }}_STACK_BYTES (by default 2048) is static. `in` and `out` must not overlap. */
void {{ pp }}_run(const {{ pp }}_inputs *in, {{ pp }}_outputs *out);

/* The same in the caller's {{ PP }}_WORKSPACE_BYTES, which need no alignment and no particular content. */
void {{ pp }}_run_with(const {{ pp }}_inputs *in, {{ pp }}_outputs *out, void *workspace);

#ifdef __cplusplus
}
#endif

#endif
