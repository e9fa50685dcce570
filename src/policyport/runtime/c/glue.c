
/* Appended to a policy or a program when it is compiled for Python. */

#if POLICYPORT_IS_POLICY

const size_t policyport_glue_sizes[] = {POLICYPORT_MACRO(BATCH_WORKSPACE_BYTES), sizeof(POLICYPORT_NAME(inputs)),
                                        sizeof(POLICYPORT_NAME(state)), sizeof(POLICYPORT_NAME(outputs))};

void policyport_glue_rows(const void *in, void *state, void *out, size_t rows, void *workspace) {
    POLICYPORT_NAME(act_batch)((const POLICYPORT_NAME(inputs) *)in, (POLICYPORT_NAME(state) *)state,
                               (POLICYPORT_NAME(outputs) *)out, rows, workspace);
}

/* A step's arguments, gathered once, because each argument of a call from Python costs as much as a small policy. */
typedef struct {
    POLICYPORT_NAME(inputs) *in;
    POLICYPORT_NAME(state) *state;
    POLICYPORT_NAME(outputs) *out;
    void *workspace;
    const double *doubles; /* if not NULL, the observation, still to be rounded into `in` */
    size_t floats;         /* how many floats `in` consists of */
} policyport_glue_call;

/* Returns zero, and does nothing, unless the whole observation is finite. */
int policyport_glue_step(const policyport_glue_call *call) {
    float *const observation = (float *)(void *)call->in;
    int finite = 1;
    for (size_t i = 0; i < call->floats; i++) {
        if (call->doubles) observation[i] = (float)call->doubles[i];
        finite &= fabsf(observation[i]) < INFINITY;
    }
    if (finite) POLICYPORT_NAME(act_with)(call->in, call->state, call->out, call->workspace);
    return finite;
}

#else

const size_t policyport_glue_sizes[] = {POLICYPORT_MACRO(WORKSPACE_BYTES), sizeof(POLICYPORT_NAME(inputs)),
                                        sizeof(POLICYPORT_NAME(outputs))};

void policyport_glue_run(const void *in, void *out, void *workspace) {
    POLICYPORT_NAME(run_with)((const POLICYPORT_NAME(inputs) *)in, (POLICYPORT_NAME(outputs) *)out, workspace);
}

#endif
