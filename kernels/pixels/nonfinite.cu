/* Counting NaNs and infinities on the GPU, bound by reading the frame once.

   A block owns 16 KB of one row, in 16-byte vectors that are aligned in memory whatever the row's
   address. Only a block that finds something touches the counters. */
#include "core/atomic.h"
#include "core/launch.cuh"
#include "pixels/math.h"

namespace {

constexpr int THREADS = 256, VECTORS = 4, VECTOR_VALUES = 8;
constexpr int SPAN = THREADS * VECTORS * VECTOR_VALUES; /* float16 values */

struct job {
    lk_nonfinite_args args;
    unsigned spans; /* in a row */
};

__global__ __launch_bounds__(THREADS) void nonfinite_kernel(const job job) {
    const lk_nonfinite_args &args = job.args;
    const int thread = static_cast<int>(threadIdx.x);
    const int64_t row = args.height == 1 ? 0 : blockIdx.x / job.spans;
    const int64_t first = (blockIdx.x - row * job.spans) * SPAN;
    const int count = static_cast<int>(min(4 * args.width - first, int64_t{SPAN}));
    const uint16_t *values =
        reinterpret_cast<const uint16_t *>(args.color.data + row * args.color.pitch) + first;
    const int head = lk_min(static_cast<int>(-reinterpret_cast<uintptr_t>(values) % 16 / 2), count);
    const int vectors = (count - head) / VECTOR_VALUES;

    uint4 loaded[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        const int at = thread + i * THREADS;
        loaded[i] = at < vectors ? reinterpret_cast<const uint4 *>(values + head)[at] : uint4{};
    }
    lk_tally tally = {};
    if (const int at = thread + (thread < head ? 0 : vectors * VECTOR_VALUES); at < count) {
        lk_tally_halves(&tally, values[at]);
    }
#pragma unroll
    for (const uint4 &vector : loaded) {
        for (const uint32_t word : {vector.x, vector.y, vector.z, vector.w}) {
            lk_tally_halves(&tally, word);
        }
    }

    __shared__ int totals[2];
    if (thread < 2) {
        totals[thread] = 0;
    }
    if (__syncthreads_or(static_cast<int>(tally.nonfinite))) {
        const int nans = __reduce_add_sync(lk::ALL_LANES, lk_sum_of_halves(tally.nans));
        const int both = __reduce_add_sync(lk::ALL_LANES, lk_sum_of_halves(tally.nonfinite));
        if (lk::lane_index() < 2) {
            atomicAdd(&totals[lk::lane_index()], lk::lane_index() == 0 ? nans : both - nans);
        }
        __syncthreads();
        if (thread < 2) {
            lk_atomic_count(&args.counts[thread], totals[thread]);
        }
    }
}

} // namespace

lk_status lk_count_nonfinite_cuda(const lk_nonfinite_args *args, lk_target target) {
    const int spans = static_cast<int>((4 * args->width - 1) / SPAN + 1);
    return lk::launch(nonfinite_kernel, {spans * args->height, THREADS}, target,
                      job{*args, static_cast<unsigned>(spans)});
}
