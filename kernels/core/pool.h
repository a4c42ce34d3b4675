/* A small thread pool that survives fork(), which GNU OpenMP does not. */
#ifndef LK_CORE_POOL_H
#define LK_CORE_POOL_H

#include "core/common.h"

enum { LK_MAX_THREADS = 256 };

typedef void (*lk_task)(const void *context, int index);

/* Runs task(context, 0 .. count - 1) in any order and returns when all are done. The caller works
   too; if another thread is using the pool, it works alone. */
LK_API void lk_parallel_for(int count, lk_task task, const void *context);

/* Threads that share a loop, the caller included. Workers start with the first loop. */
LK_API int lk_thread_count(void);
LK_API void lk_set_thread_count(int count);

#endif
