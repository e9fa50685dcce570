/* The threads that Python hands to a policy's act_on. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#define LOAD(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
#define ADD(place, value) __atomic_add_fetch(place, value, __ATOMIC_SEQ_CST)

/* Waking a thread takes longer than many a layer. So one that is idle looks for work this often before it sleeps. */
#define LOOKS 2000

typedef void task_function(void *data, int i);

typedef struct {
    struct { /* a policy_threads */
        int count;
        void (*parallel_for)(void *context, task_function *task, void *data, int tasks);
        void *context;
    } threads;
    task_function *task;
    void *data;
    int untaken, unfinished, sleepers, is_busy, is_closed;
    pid_t process; /* a fork has none of its workers */
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    pthread_t workers[];
} pool;

static int take_a_task(pool *p) {
    int i = LOAD(&p->untaken);
    if (i == 0 || !__atomic_compare_exchange_n(&p->untaken, &i, i - 1, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) return 0;
    p->task(p->data, i);
    ADD(&p->unfinished, -1);
    return 1;
}

static void *work(void *context) {
    pool *const p = context;
    while (!LOAD(&p->is_closed)) {
        for (int looks = 0; looks < LOOKS; looks++) {
            if (take_a_task(p)) looks = 0;
            else sched_yield();
        }
        pthread_mutex_lock(&p->lock);
        ADD(&p->sleepers, 1);
        while (!LOAD(&p->untaken) && !LOAD(&p->is_closed)) pthread_cond_wait(&p->has_work, &p->lock);
        ADD(&p->sleepers, -1);
        pthread_mutex_unlock(&p->lock);
    }
    return NULL;
}

static void wake(pool *p) {
    pthread_mutex_lock(&p->lock);
    pthread_cond_broadcast(&p->has_work);
    pthread_mutex_unlock(&p->lock);
}

static void parallel_for(void *context, task_function *task, void *data, int tasks) {
    pool *const p = context;
    if (p->process != getpid() || __atomic_exchange_n(&p->is_busy, 1, __ATOMIC_SEQ_CST)) {
        for (int i = 0; i < tasks; i++) task(data, i);
        return;
    }
    p->task = task, p->data = data;
    STORE(&p->unfinished, tasks - 1);
    STORE(&p->untaken, tasks - 1);
    if (LOAD(&p->sleepers)) wake(p);
    task(data, 0);
    while (LOAD(&p->unfinished))
        if (!take_a_task(p)) sched_yield();
    STORE(&p->is_busy, 0);
}

void policyport_close_pool(pool *p) {
    if (p->process != getpid()) return;
    STORE(&p->is_closed, 1);
    wake(p);
    for (int i = 0; i < p->threads.count - 1; i++) pthread_join(p->workers[i], NULL);
    pthread_cond_destroy(&p->has_work);
    pthread_mutex_destroy(&p->lock);
    free(p);
}

/* The calling thread is one of `count`. Gives NULL if the system cannot start the others. */
pool *policyport_open_pool(int count) {
    pool *const p = calloc(1, sizeof *p + count * sizeof *p->workers);
    if (!p) return NULL;
    p->threads.parallel_for = parallel_for, p->threads.context = p, p->process = getpid();
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->has_work, NULL);
    for (p->threads.count = 1; p->threads.count < count; p->threads.count++) {
        if (pthread_create(&p->workers[p->threads.count - 1], NULL, work, p) == 0) continue;
        policyport_close_pool(p);
        return NULL;
    }
    return p;
}
