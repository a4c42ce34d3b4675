/* Relaxed atomic updates, spelled alike for both devices. */
#ifndef LK_CORE_ATOMIC_H
#define LK_CORE_ATOMIC_H

#include "core/scalar.h"

/* Threads add to a row of sums between lk_lock_row and lk_unlock_row. A GPU adds atomically and
   needs no lock. For a CPU, one lock is far cheaper than an atomic for each column. */

enum { LK_ROW_LOCKS = 4096 };

typedef struct {
    bool held[LK_ROW_LOCKS]; /* start as false */
} lk_row_locks;

LK_INLINE void lk_lock_row(lk_row_locks *locks, int row) {
#ifndef __CUDA_ARCH__
    while (__atomic_test_and_set(&locks->held[row % LK_ROW_LOCKS], __ATOMIC_ACQUIRE)) {
    }
#endif
}

LK_INLINE void lk_add_in_row(float *sum, float value) {
#ifdef __CUDA_ARCH__
    atomicAdd(sum, value);
#else
    *sum += value;
#endif
}

LK_INLINE void lk_count_in_row(int64_t *sum, int64_t value) {
#ifdef __CUDA_ARCH__
    atomicAdd((unsigned long long *)sum, (unsigned long long)value);
#else
    *sum = (int64_t)((uint64_t)*sum + (uint64_t)value);
#endif
}

LK_INLINE void lk_unlock_row(lk_row_locks *locks, int row) {
#ifndef __CUDA_ARCH__
    __atomic_clear(&locks->held[row % LK_ROW_LOCKS], __ATOMIC_RELEASE);
#endif
}

/* `value` is not negative, so its bits order like an integer's. Most calls only read. */
LK_INLINE void lk_atomic_raise(float *largest, float value) {
#ifdef __CUDA_ARCH__
    if (*largest < value) {
        atomicMax((int *)largest, __float_as_int(value));
    }
#else
    float seen;
    __atomic_load(largest, &seen, __ATOMIC_RELAXED);
    while (seen < value && !__atomic_compare_exchange(largest, &seen, &value, true,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
#endif
}

/* Returns what was there. */
LK_INLINE int32_t lk_atomic_swap(int32_t *place, int32_t value) {
#ifdef __CUDA_ARCH__
    return atomicExch(place, value);
#else
    return __atomic_exchange_n(place, value, __ATOMIC_RELAXED);
#endif
}

/* Returns the count before. */
LK_INLINE int64_t lk_atomic_count(int64_t *count, int more) {
#ifdef __CUDA_ARCH__
    return (int64_t)atomicAdd((unsigned long long *)count, (unsigned long long)more);
#else
    return __atomic_fetch_add(count, more, __ATOMIC_RELAXED);
#endif
}

#endif
