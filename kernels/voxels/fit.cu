/* A fitting step on the GPU; fit.h has the method.

   draw     a thread for each ray skips to the first thing that it may hit. Those that have any join
            a queue.
   trace    a warp for each queued ray renders it and pushes its records: see warp_walk.cuh.
   judge    a thread for each ray takes it through the background, if any, and finds its error.
   update   a thread for each row sums its list. A warp's rows are contiguous, so they pass through
            shared memory whole, and arrive while the lists are walked. */
#include <cuda_pipeline.h>

#include "voxels/fit_rays.h"
#include "voxels/fit_rows.h"
#include "voxels/warp_walk.cuh"

namespace {

using namespace lk;

constexpr int DRAW_THREADS = 128, JUDGE_THREADS = 64, TRACE_WARPS = 1, UPDATE_WARPS = 2;

__global__
__launch_bounds__(DRAW_THREADS) void draw_kernel(const __grid_constant__ lk_voxel_step step) {
    if (lk_overflowed(&step, step.index - 1)) {
        if (thread_number() == 0) {
            step.call.record_counts[step.index] = step.call.record_counts[step.index - 1];
        }
        return;
    }
    if (thread_number() < step.call.rays) {
        const lk_drawn_ray drawn = lk_draw_ray(&step, thread_number());
        if (drawn.first < drawn.ray.count) {
            step.queue[atomicAdd(&step.queue_lengths[step.index], 1)] = drawn;
        }
    }
}

template <bool SPREADS> struct recording_pass {
    static constexpr int TERMS = 8;
    static constexpr bool DEPTH = false, SPREAD = SPREADS;
    const lk_voxel_step &step;
    const lk_drawn_ray &drawn;
    int64_t place; /* of the window's first record, in lane 0 */

    __device__ __forceinline__ void announce(int visits, const walk_memory &memory) {
        for (int visit = lane_index(); visit < visits; visit += WARP) {
            prefetch_far(step.heads + memory.rows[visit]);
        }
        if (lane_index() == 0) {
            place = lk_atomic_count(&step.call.record_counts[step.index], visits);
        }
    }

    __device__ __forceinline__ void find_terms(const lane_sample &own, const walk_memory &,
                                               float terms[TERMS]) const {
        lk_record_terms(&step.call, &drawn.ray, &own.sample, &own.sums, SPREAD, terms);
    }

    __device__ __forceinline__ void emit(int first, int count, int row,
                                         const float sums[TERMS]) const {
        const int64_t own_place = __shfl_sync(ALL_LANES, place, 0) + first + lane_index();
        if (lane_index() < count) {
            lk_push_record(&step, own_place, row, drawn.number, sums);
        }
    }
};

template <bool SPREAD>
__global__
__launch_bounds__(TRACE_WARPS *WARP) void trace_kernel(const __grid_constant__ lk_voxel_step step) {
    __shared__ walk_memory memory[TRACE_WARPS];
    const int index = static_cast<int>(blockIdx.x) * TRACE_WARPS + warp_index();
    if (index >= step.queue_lengths[step.index]) {
        return;
    }
    const lk_drawn_ray drawn = step.queue[index];
    recording_pass<SPREAD> pass = {step, drawn, 0};
    const lk_sums sums = warp_walk<LK_MAX_BASIS>(step.call.grid, step.call.march, drawn.ray,
                                                 drawn.first, false, pass, memory[warp_index()]);
    if (lane_index() == 0) {
        lk_note_sums(&step, &step.queue[index], &sums);
    }
}

template <bool SURROUNDED>
__global__ __launch_bounds__(JUDGE_THREADS,
                             8) void judge_kernel(const __grid_constant__ lk_voxel_step step) {
    const bool judged = thread_number() < step.call.rays && !lk_overflowed(&step, step.index);
    const float own = judged ? lk_judge_ray(&step, thread_number(), SURROUNDED, nullptr) : 0.0f;
    const float squares = warp_sum(own);
    if (lane_index() == 0 && squares > 0.0f) {
        atomicAdd(&step.call.squared_errors[step.index], static_cast<double>(squares));
    }
}

template <bool SHARED>
__global__ __launch_bounds__(UPDATE_WARPS *WARP) void update_kernel(
    const __grid_constant__ lk_voxel_step step) {
    __shared__ float tiles[UPDATE_WARPS][WARP * LK_MAX_WIDTH];
    const int row = thread_number(), lane = lane_index();
    const int32_t head = row < step.call.grid.rows ? step.heads[row] : 0;
    const unsigned touched = __ballot_sync(ALL_LANES, head || lk_is_smoothed(&step, row));
    if (!touched || lk_overflowed(&step, step.index)) {
        return;
    }
    float *tile = tiles[threadIdx.x / WARP];
    float *sh = step.call.grid.values.sh + static_cast<int64_t>(row - lane) * LK_MAX_WIDTH;
    unsigned moved = 0; /* which of this lane's places in the tile belong to touched rows */
#pragma unroll
    for (int i = 0; i < LK_MAX_WIDTH; i++) {
        const unsigned at = i * WARP + lane;
        if (touched >> at / LK_MAX_WIDTH & 1) {
            __pipeline_memcpy_async(tile + at, sh + at, sizeof(float));
            moved |= 1u << i;
        }
    }
    __pipeline_commit();
    float gradient[LK_FIT_COLUMNS];
    const bool is_touched = touched >> lane & 1;
    if (is_touched) {
        prefetch(step.call.moments + static_cast<int64_t>(row) * step.call.moment_count);
        prefetch(step.call.grid.values.density + row);
        step.heads[row] = 0;
        lk_gather_gradient(&step, row, head, gradient);
    }
    __pipeline_wait_prior(0);
    __syncwarp();
    if (is_touched) {
        lk_update_row(&step, row, SHARED, gradient, tile + lane * LK_MAX_WIDTH);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < LK_MAX_WIDTH; i++) {
        if (moved >> i & 1) {
            sh[i * WARP + lane] = tile[i * WARP + lane];
        }
    }
}

} // namespace

lk_status lk_voxel_fit_trace_cuda(const lk_voxel_step *args, lk_target target) {
    const int rays = args->call.rays;
    LK_TRY(launch(draw_kernel, {lk_ceil_div(rays, DRAW_THREADS), DRAW_THREADS}, target, *args));
    return launch(args->call.spread > 0.0f ? trace_kernel<true> : trace_kernel<false>,
                  {lk_ceil_div(rays, TRACE_WARPS), TRACE_WARPS * WARP}, target, *args);
}

lk_status lk_voxel_fit_judge_cuda(const lk_voxel_step *args, lk_target target) {
    return launch(args->call.grid.background.rows ? judge_kernel<true> : judge_kernel<false>,
                  {lk_ceil_div(args->call.rays, JUDGE_THREADS), JUDGE_THREADS}, target, *args);
}

lk_status lk_voxel_fit_update_cuda(const lk_voxel_step *args, lk_target target) {
    constexpr int THREADS = UPDATE_WARPS * WARP;
    if (args->call.grid.rows == 0) {
        return LK_OK;
    }
    const bool shared = args->call.moment_count == LK_SHARED_MOMENTS;
    return launch(shared ? update_kernel<true> : update_kernel<false>,
                  {lk_ceil_div(args->call.grid.rows, THREADS), THREADS}, target, *args);
}
