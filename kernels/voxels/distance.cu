/* The distance transform on the GPU; distance.h has the method. Distances are uint16 in between.

   Along z, a warp owns a line and finds the nearest occupied voxels in its ballots. Along y and x,
   a thread owns a line, with its table in shared memory. The tables leave room for few threads, so
   each keeps a batch of loads in flight, and the chain of table lookups bounds the sweeps. */
#include "core/launch.cuh"
#include "voxels/distance.h"

namespace {

using namespace lk;

constexpr int LINE_WARPS = 8, BATCH = 16, TABLE_BYTES = 48 * 1024;

__global__ __launch_bounds__(LINE_WARPS *WARP) void nearest_kernel(const lk_codes_args args) {
    const int length = args.shape.side[2], words = lk_ceil_div(length, WARP), lane = lane_index();
    const int line = static_cast<int>(blockIdx.x) * LINE_WARPS + warp_index();
    if (line >= args.shape.side[0] * args.shape.side[1]) {
        return;
    }
    /* For each word of the line: its bits, and the last occupied voxel before it. */
    int2 *found = &dynamic_shared<int2>() + warp_index() * words;
    const int32_t *links = args.links + line * length;
    const int far = lk_longest_side(args.shape);
    int before = -far;
    for (int first = 0; first < words; first += BATCH) {
        int32_t loaded[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int z = (first + i) * WARP + lane;
            loaded[i] = z < length ? links[z] : -1;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int word = first + i, bits = __ballot_sync(ALL_LANES, loaded[i] >= 0);
            if (loaded[i] >= 0 && args.out != args.links) {
                args.out[line * length + word * WARP + lane] = loaded[i];
            }
            if (word < words && lane == 0) {
                found[word] = {bits, before};
            }
            before = bits ? word * WARP + 31 - __clz(bits) : before;
        }
    }
    __syncwarp();
    int after = length + far;
    for (int word = words - 1; word >= 0; word--) {
        const int z = word * WARP + lane;
        const unsigned bits = found[word].x, lower = bits << (31 - lane), upper = bits >> lane;
        const int back = lower ? __clz(lower) : z - found[word].y;
        const int ahead = upper ? __ffs(upper) - 1 : after - z;
        if (z < length) {
            static_cast<uint16_t *>(args.workspace)[line * length + z] = min(min(back, ahead), far);
        }
        after = bits ? word * WARP + __ffs(bits) - 1 : after;
    }
}

struct sweep_args {
    lk_lines lines;
    uint16_t *distances;
    int32_t *codes; /* the last sweep writes these instead */
};

/* Walks `length` voxels from `start`, `stride` apart. */
template <bool CODES>
__device__ __forceinline__ void sweep(const sweep_args &args, int start, int stride) {
    const int length = args.lines.length, pitch = static_cast<int>(blockDim.x);
    uint16_t *last = &dynamic_shared<uint16_t>() + threadIdx.x;
#pragma unroll 8
    for (int value = 0; value <= length; value++) {
        last[value * pitch] = 0;
    }
    int ahead[2 * BATCH], result = LK_MAX_SIDE;
    const auto load = [&](int i) { return args.distances[start + min(i, length - 1) * stride]; };
#pragma unroll
    for (int i = 0; i < 2 * BATCH; i++) {
        ahead[i] = load(i);
    }
    for (int first = 0; first < length; first += 2 * BATCH) {
#pragma unroll
        for (int half = 0; half < 2 * BATCH; half += BATCH) {
#pragma unroll
            for (int slot = half; slot < half + BATCH; slot++) {
                const int i = first + slot;
                result = lk_sweep(result, ahead[slot], i, length, last, pitch);
                if (CODES && i < length && result > 0) {
                    args.codes[start + i * stride] = -result;
                } else if (!CODES && i < length) {
                    args.distances[start + i * stride] = result;
                }
            }
#pragma unroll
            for (int slot = half; slot < half + BATCH; slot++) {
                ahead[slot] = load(first + slot + 2 * BATCH);
            }
        }
    }
}

template <bool CODES> __global__ __launch_bounds__(WARP) void sweep_kernel(const sweep_args args) {
    if (thread_number() < args.lines.count) {
        const int start = lk_line_start(args.lines, thread_number());
        sweep<false>(args, start, args.lines.stride);
        sweep<CODES>(args, start + (args.lines.length - 1) * args.lines.stride, -args.lines.stride);
    }
}

} // namespace

lk_status lk_distance_codes_cuda(const lk_codes_args *args, lk_target target) {
    const int *side = args->shape.side;
    const size_t found_bytes = sizeof(int2) * LINE_WARPS * lk_ceil_div(side[2], WARP);
    LK_TRY(launch(nearest_kernel,
                  {lk_ceil_div(side[0] * side[1], LINE_WARPS), LINE_WARPS * WARP, found_bytes},
                  target, *args));
    for (int axis = 1; axis >= 0; axis--) {
        const sweep_args job = {lk_lines_along(args->shape, axis),
                                static_cast<uint16_t *>(args->workspace), args->out};
        const size_t table = sizeof(uint16_t) * (job.lines.length + 1);
        const int threads = lk_min(WARP, static_cast<int>(TABLE_BYTES / table));
        LK_TRY(launch(axis == 0 ? sweep_kernel<true> : sweep_kernel<false>,
                      {lk_ceil_div(job.lines.count, threads), threads, threads * table}, target,
                      job));
    }
    return LK_OK;
}
