{# Declares `entry`, which own_workspace.c defines. #}
/* WebAssembly and devices have small stacks, which overflow without a fault. */
#if !defined({{ PP }}_STACK_BYTES) && (defined(__wasm__) || !(defined(__unix__) || defined(__APPLE__) || defined(_WIN32)))
#define {{ PP }}_STACK_BYTES 2048
#endif

#if defined({{ PP }}_STACK_BYTES) && {{ PP }}_WORKSPACE_BYTES > {{ PP }}_STACK_BYTES && !(defined(__GCC_ATOMIC_INT_LOCK_FREE) && __GCC_ATOMIC_INT_LOCK_FREE == 2)
/* Without atomic instructions, as on a Cortex-M0, overlapping calls could share the static workspace, so a call does
 * not compile. Call {{ entry }}_with; or, if each task's stack has room, define {{ PP }}_STACK_BYTES as at
 * least {{ PP }}_WORKSPACE_BYTES for all your files. */
#define {{ entry }}({{ arguments }}) this_processor_has_no_atomics_so_call_{{ entry }}_with
#else
/* The same, with the workspace on the stack; or static, if it is larger than {{ PP }}_STACK_BYTES. */
{{ returns }} {{ entry }}({{ parameters }});
#endif
