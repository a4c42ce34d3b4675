#include "core/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

/* Training issues loops microseconds apart, and waking a sleeper takes tens of them, so a waiting
   thread yields this many times (about 0.1 ms) before it sleeps. */
enum { YIELDS_BEFORE_SLEEP = 400 };

enum { WORKER_STACK_BYTES = 2 << 20 }; /* kernels keep their tiles on the stack */

static struct {
    pthread_mutex_t caller; /* held by the thread whose loop is running */
    pthread_mutex_t state;  /* guards the loop's description and its seats */
    pthread_cond_t posted, drained;
    int workers; /* started so far */
    int seats;   /* how many more may join this loop */
    lk_task task;
    const void *context;
    int count;
    atomic_int next, busy;
    atomic_uint generation;
} pool = {.caller = PTHREAD_MUTEX_INITIALIZER,
          .state = PTHREAD_MUTEX_INITIALIZER,
          .posted = PTHREAD_COND_INITIALIZER,
          .drained = PTHREAD_COND_INITIALIZER};

static atomic_int thread_count = 1;

int lk_thread_count(void) {
    return thread_count;
}

void lk_set_thread_count(int count) {
    thread_count = lk_min(lk_max(count, 1), LK_MAX_THREADS);
}

static void run_tasks(void) {
    for (int index = pool.next++; index < pool.count; index = pool.next++) {
        pool.task(pool.context, index);
    }
}

static void *work(void *unused) {
    unsigned seen = pool.generation - 1;
    for (;;) {
        for (int i = 0; i < YIELDS_BEFORE_SLEEP && pool.generation == seen; i++) {
            sched_yield();
        }
        pthread_mutex_lock(&pool.state);
        while (pool.generation == seen) {
            pthread_cond_wait(&pool.posted, &pool.state);
        }
        seen = pool.generation;
        if (pool.seats > 0) {
            pool.seats--;
            pool.busy++;
            pthread_mutex_unlock(&pool.state);
            run_tasks();
            pthread_mutex_lock(&pool.state);
            if (--pool.busy == 0) {
                pthread_cond_signal(&pool.drained);
            }
        }
        pthread_mutex_unlock(&pool.state);
    }
    return unused;
}

/* A child has none of the workers, and may have inherited locks that they held. */
static void forget_workers(void) {
    pthread_mutex_init(&pool.caller, NULL);
    pthread_mutex_init(&pool.state, NULL);
    pthread_cond_init(&pool.posted, NULL);
    pthread_cond_init(&pool.drained, NULL);
    pool.workers = pool.seats = 0;
    pool.busy = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

/* Workers block every signal, so that Ctrl-C reaches the program's own threads. If the system
   refuses a thread, the loop runs on those that exist. */
static void start_workers(int wanted) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    pthread_t thread;
    while (pool.workers < wanted && pthread_create(&thread, &attributes, work, NULL) == 0) {
        pool.workers++;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void lk_parallel_for(int count, lk_task task, const void *context) {
    const int helpers = lk_min(thread_count, count) - 1;
    if (helpers <= 0 || pthread_mutex_trylock(&pool.caller) != 0) {
        for (int index = 0; index < count; index++) {
            task(context, index);
        }
        return;
    }
    if (pool.workers < helpers) {
        start_workers(helpers);
    }
    pthread_mutex_lock(&pool.state);
    pool.task = task;
    pool.context = context;
    pool.count = count;
    pool.next = 0;
    pool.seats = helpers;
    pool.generation++;
    pthread_cond_broadcast(&pool.posted);
    pthread_mutex_unlock(&pool.state);

    run_tasks();

    for (int i = 0; i < YIELDS_BEFORE_SLEEP && pool.busy > 0; i++) {
        sched_yield();
    }
    pthread_mutex_lock(&pool.state);
    pool.seats = 0;
    while (pool.busy > 0) {
        pthread_cond_wait(&pool.drained, &pool.state);
    }
    pthread_mutex_unlock(&pool.state);
    pthread_mutex_unlock(&pool.caller);
}
