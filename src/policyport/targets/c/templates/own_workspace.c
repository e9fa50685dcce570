{# Defines `entry`, which provides the workspace for `entry`_with. #}
/* WebAssembly and devices have small stacks, which overflow without a fault. */
#if !defined({{ PP }}_STACK_BYTES) && (defined(__wasm__) || !(defined(__unix__) || defined(__APPLE__) || defined(_WIN32)))
#define {{ PP }}_STACK_BYTES 2048
#endif

#if defined({{ PP }}_STACK_BYTES) && {{ PP }}_WORKSPACE_BYTES > {{ PP }}_STACK_BYTES
{{ PP }}_OUTLINE void {{ entry }}_on_stack({{ parameters }}) {
#else
void {{ entry }}({{ parameters }}) {
#endif
    float workspace[{{ PP }}_WORKSPACE_BYTES / sizeof(float)];
    {{ entry }}_with({{ arguments }}, workspace);
}

#if defined({{ PP }}_STACK_BYTES) && {{ PP }}_WORKSPACE_BYTES > {{ PP }}_STACK_BYTES
#if defined(__GCC_ATOMIC_CHAR_LOCK_FREE) && __GCC_ATOMIC_CHAR_LOCK_FREE == 2
#define {{ PP }}_SWAP(flag, old, value) ((old) = __atomic_exchange_n(&(flag), value, __ATOMIC_ACQ_REL))
#else
#define {{ PP }}_SWAP(flag, old, value) ((old) = (flag), (flag) = (value))
#endif

/* The workspace is static. Only a call that overlaps another, from a second thread, takes it from the stack. */
void {{ entry }}({{ parameters }}) {
    static float workspace[{{ PP }}_WORKSPACE_BYTES / sizeof(float)];
    static volatile char is_taken;
    char was_taken;
    {{ PP }}_SWAP(is_taken, was_taken, 1);
    if (was_taken) {
        {{ entry }}_on_stack({{ arguments }});
        return;
    }
    {{ entry }}_with({{ arguments }}, workspace);
    {{ PP }}_SWAP(is_taken, was_taken, 0);
}
#endif
