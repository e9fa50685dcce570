
/* Appended to a policy or a program when it is compiled for Python. */

#ifdef _WIN32
#define POLICYPORT_EXPORT __declspec(dllexport)
#else
#define POLICYPORT_EXPORT
#endif

typedef POLICYPORT_NAME(inputs) policyport_glue_inputs;
typedef POLICYPORT_NAME(outputs) policyport_glue_outputs;

/* The C of earlier releases returns no status, and nor does a program that checks nothing. */
#if POLICYPORT_MACRO(STATUS_NAN)
#define POLICYPORT_STATUS(call) (call)
#else
#define POLICYPORT_STATUS(call) ((call), 0)
#endif

#if POLICYPORT_IS_POLICY
typedef POLICYPORT_NAME(state) policyport_glue_state;
#define POLICYPORT_WORKSPACE POLICYPORT_MACRO(BATCH_WORKSPACE_BYTES)

/* The C of earlier releases takes no threads. */
#if POLICYPORT_MACRO(MOST_THREADS)
#define POLICYPORT_STEP(in, state, out, workspace, threads) POLICYPORT_NAME(act_on)(in, state, out, workspace, threads)
#define POLICYPORT_ROWS(in, state, out, rows, workspace, threads) POLICYPORT_NAME(act_batch_on)(in, state, out, rows, workspace, threads)

POLICYPORT_EXPORT
const size_t policyport_glue_threads[] = {POLICYPORT_MACRO(MOST_THREADS), POLICYPORT_MACRO(THREAD_BYTES)};
#else
#define POLICYPORT_STEP(in, state, out, workspace, threads) POLICYPORT_NAME(act_with)(in, state, out, workspace)
#define POLICYPORT_ROWS(in, state, out, rows, workspace, threads) POLICYPORT_NAME(act_batch)(in, state, out, rows, workspace)
#endif

POLICYPORT_EXPORT
int policyport_glue_rows(const policyport_glue_inputs *in, policyport_glue_state *state,
                         policyport_glue_outputs *out, size_t rows, void *workspace, const void *threads) {
    return POLICYPORT_STATUS(POLICYPORT_ROWS(in, state, out, rows, workspace, threads));
}
#else
typedef uint8_t policyport_glue_state;
#define POLICYPORT_WORKSPACE POLICYPORT_MACRO(WORKSPACE_BYTES)
#define POLICYPORT_STEP(in, state, out, workspace, threads) POLICYPORT_NAME(run_with)(in, out, workspace)
#endif

POLICYPORT_EXPORT
const size_t policyport_glue_sizes[] = {POLICYPORT_WORKSPACE, sizeof(policyport_glue_inputs),
                                        sizeof(policyport_glue_state), sizeof(policyport_glue_outputs)};

/* A step's arguments, gathered once, because each argument of a call from Python costs as much as a small policy. */
typedef struct {
    policyport_glue_inputs *in;
    policyport_glue_state *state;
    policyport_glue_outputs *out;
    void *workspace;
    const void *threads;
    size_t checked;        /* how many floats at the start of `in` must be finite */
    const double *doubles; /* if not NULL, those numbers, still to be rounded into `in` */
} policyport_glue_call;

/* Returns the step's status; or -1, and takes no step, if the check fails. */
POLICYPORT_EXPORT
int policyport_glue_step(const policyport_glue_call *call) {
    float *const floats = (float *)(void *)call->in;
    int finite = 1;
    for (size_t i = 0; i < call->checked; i++) {
        if (call->doubles) floats[i] = (float)call->doubles[i];
        finite &= fabsf(floats[i]) < INFINITY;
    }
    return finite ? POLICYPORT_STATUS(POLICYPORT_STEP(call->in, call->state, call->out, call->workspace, call->threads)) : -1;
}
