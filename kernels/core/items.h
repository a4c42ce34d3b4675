/* Kernels that treat many items alike and need no schedule of their own. Each is one function,

       void item(const Args *args, int index, lk_share share)

   where Args starts with an lk_items. LK_ITEM_KERNEL defines its build for the file's device. */
#ifndef LK_CORE_ITEMS_H
#define LK_CORE_ITEMS_H

#include "core/atomic.h"
#include "core/dispatch.h"

typedef struct {
    int count;
    bool in_order; /* one item at a time, so that atomic sums repeat bit for bit */
} lk_items;

/* On a GPU several threads may share an item: each takes columns first, first + stride, ... */
typedef struct {
    int first, stride;
    lk_row_locks *locks; /* the CPU's alone */
} lk_share;

#ifdef __CUDACC__
#include "core/launch.cuh"

namespace lk {

constexpr int ITEM_THREADS = 256;

template <auto Item, int LANES, typename Args>
__global__ __launch_bounds__(ITEM_THREADS) void item_kernel(const __grid_constant__ Args args) {
    const unsigned first = blockIdx.x * (ITEM_THREADS / LANES) + threadIdx.x / LANES;
    const unsigned count = args.items.count;
    const unsigned end = args.items.in_order ? count : min(first + 1, count);
#pragma unroll 1
    for (unsigned index = first; index < end; index++) {
        Item(&args, static_cast<int>(index), {static_cast<int>(threadIdx.x % LANES), LANES});
    }
}

template <auto Item, int LANES, typename Args>
lk_status launch_items(const Args &args, lk_target target) {
    if (args.items.count == 0) {
        return LK_OK;
    }
    const launch_shape spread = {(args.items.count - 1) / (ITEM_THREADS / LANES) + 1, ITEM_THREADS};
    return launch(item_kernel<Item, LANES, Args>,
                  args.items.in_order ? launch_shape{1, LANES} : spread, target, args);
}

} // namespace lk

#define LK_ITEM_KERNEL(name, Args, item, gpu_lanes, cpu_grain)                                     \
    lk_status name##_cuda(const Args *args, lk_target target) {                                    \
        return lk::launch_items<item, gpu_lanes>(*args, target);                                   \
    }
#else
#include "core/pool.h"

typedef struct {
    const void *args;
    lk_row_locks *locks;
} lk_item_job;

#define LK_ITEM_KERNEL(name, Args, item, gpu_lanes, cpu_grain)                                     \
    static void name##_task(const void *context, int task) {                                       \
        const lk_item_job *job = context;                                                          \
        const Args args = *(const Args *)job->args; /* a copy, which no store can alias */         \
        const int first = task * (cpu_grain), left = args.items.count - first;                     \
        const int end = first + (args.items.in_order ? left : lk_min(left, cpu_grain));            \
        for (int index = first; index < end; index++) {                                            \
            item(&args, index, (lk_share){0, 1, job->locks});                                      \
        }                                                                                          \
    }                                                                                              \
    lk_status LK_CPU_BUILD(name)(const Args *args, lk_target target) {                             \
        (void)target;                                                                              \
        lk_row_locks locks = {0};                                                                  \
        const int tasks = (args->items.count - 1) / (cpu_grain) + 1;                               \
        lk_parallel_for(args->items.in_order ? 1 : tasks, name##_task,                             \
                        &(lk_item_job){args, &locks});                                             \
        return LK_OK;                                                                              \
    }
#endif

#endif
