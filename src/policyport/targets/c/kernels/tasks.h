#pragma once
#include "shares.h"

/* What the tasks of one step are given. */
typedef struct {
    void *const *arrays;
    char *spare; /* PP_THREAD_BYTES for each task after the first */
    int tasks;
} pp_job;

PP_INLINE void pp_run_tasks(pp_task *task, int most, void *const *arrays, void *workspace, const pp_threads *threads) {
    const int tasks = threads && threads->count > 1 ? pp_least(threads->count, most) : 1;
    pp_job job = {arrays, pp_aligned(workspace) + (PP_WORKSPACE_BYTES - 64), tasks};
    if (tasks > 1) threads->parallel_for(threads->context, task, &job, tasks);
    else task(&job, 0);
}

/* The first task's scratch space is a buffer like any other, so one thread needs no more than the workspace. */
PP_INLINE void *pp_own_scratch(const pp_job *job, int task, void *first) {
    return task ? job->spare + (size_t)(task - 1) * PP_THREAD_BYTES : first;
}
