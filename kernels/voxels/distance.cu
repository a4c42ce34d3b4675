/* The distance transform on the GPU; distance.h has the method. Distances are uint16 in between.

   Along z, a warp owns a line and finds the nearest occupied voxels in its ballots. Bytes bound it.

   In a sweep, a thread owns a line, with its table in shared memory. The tables leave room for few
   threads, so each fetches far ahead, and their latency bounds it.

   The first sweep needs no table if a block can hold a whole line along z: within a plane, a line's
   result is the least of its own distances, and one more than the three nearest results of the line
   before. That is done forward and then backward, on pairs of distances, and bytes bound it. */
#include "core/launch.cuh"
#include "voxels/distance.h"

namespace {

using namespace lk;

constexpr int LINE_WARPS = 8, BATCH = 16, TABLE_BYTES = 48 * 1024;
constexpr int AHEAD = 48; /* voxels that a sweep fetches into L2; the best on an H100 */
constexpr int RUN = 8, MOST_RUNS = 256, CHUNK = 8;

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

/* A thread's distances along z, two to a word. */
struct __align__(16) run {
    unsigned pairs[RUN / 2];
};

constexpr unsigned BEYOND = 0x7fff7fff;

/* The first and the last pair of each thread's run, between two that stand for the plane's edge. */
struct run_ends {
    unsigned first[MOST_RUNS + 1], last[MOST_RUNS + 1];
};

/* A line's result, from that of the line before. Calls take two `ends` in turn, which spares them a
   second barrier. */
__device__ __forceinline__ run spread(const run &before, const run &own, run_ends &ends) {
    const unsigned *pairs = before.pairs;
    ends.first[threadIdx.x] = pairs[0];
    ends.last[threadIdx.x + 1] = pairs[3];
    __syncthreads();
    const unsigned left = ends.last[threadIdx.x], right = ends.first[threadIdx.x + 1];
    const unsigned words[] = {left, pairs[0], pairs[1], pairs[2], pairs[3], right};
    run result;
#pragma unroll
    for (int i = 0; i < RUN / 2; i++) {
        const unsigned least = __vimin3_u16x2(__byte_perm(words[i], pairs[i], 0x5432), pairs[i],
                                              __byte_perm(pairs[i], words[i + 2], 0x5432));
        result.pairs[i] = __viaddmin_u16x2(least, 0x00010001, own.pairs[i]);
    }
    return result;
}

/* A block owns a plane. Going forward it stores only the first line of each chunk, from which it
   finds the others again on the way back. Past the end, the last line repeats. */
__global__ __launch_bounds__(MOST_RUNS, 1) void plane_kernel(const sweep_args args) {
    __shared__ run_ends ends[2];
    if (threadIdx.x == 0) {
        for (run_ends &each : ends) {
            each.last[0] = each.first[blockDim.x] = BEYOND;
        }
    }
    const int length = args.lines.length, stride = args.lines.stride / RUN;
    const int chunks = lk_ceil_div(length, CHUNK);
    run *runs =
        reinterpret_cast<run *>(args.distances + lk_line_start(args.lines, RUN * thread_number()));
    const run nothing = {{BEYOND, BEYOND, BEYOND, BEYOND}};
    run lines[CHUNK], coming[CHUNK], result = nothing;
    const auto load = [&](int chunk) {
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            coming[i] = runs[min(chunk * CHUNK + i, length - 1) * stride];
        }
    };

    load(0);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++) {
        memcpy(lines, coming, sizeof lines);
        load(min(chunk + 1, chunks - 1));
#pragma unroll
        for (int i = 0; i < CHUNK; i++) {
            result = spread(result, lines[i], ends[i % 2]);
            if (i == 0) {
                runs[chunk * CHUNK * stride] = result;
            }
        }
    }

    result = nothing;
    load(chunks - 1);
#pragma unroll 1
    for (int chunk = chunks - 1; chunk >= 0; chunk--) {
        memcpy(lines, coming, sizeof lines);
        load(max(chunk - 1, 0));
#pragma unroll
        for (int i = 1; i < CHUNK; i++) {
            lines[i] = spread(lines[i - 1], lines[i], ends[(i + 1) % 2]);
        }
#pragma unroll
        for (int i = CHUNK - 1; i >= 0; i--) {
            result = spread(result, lines[i], ends[i % 2]);
            if (chunk * CHUNK + i < length) {
                runs[(chunk * CHUNK + i) * stride] = result;
            }
        }
        __syncthreads(); /* the turns were odd in number */
    }
}

__host__ __device__ int table_vectors(int length, int lines) {
    return lk_ceil_div((length + 1) * lines, sizeof(uint4) / sizeof(int16_t));
}

__device__ __forceinline__ void clear_tables(int length) {
    constexpr unsigned NEVER = LK_NEVER * 0x01010101u;
    const int threads = static_cast<int>(blockDim.x);
    __syncthreads();
#pragma unroll 4
    for (int i = static_cast<int>(threadIdx.x); i < table_vectors(length, threads); i += threads) {
        (&dynamic_shared<uint4>())[i] = {NEVER, NEVER, NEVER, NEVER};
    }
    __syncthreads();
}

/* Walks a line from `start`, in steps of `stride`. */
template <bool CODES>
__device__ __forceinline__ void sweep(const sweep_args &args, int start, int stride) {
    const int length = args.lines.length, pitch = static_cast<int>(blockDim.x);
    clear_tables(length);
    if (thread_number() >= args.lines.count) {
        return;
    }
    int16_t *last = &dynamic_shared<int16_t>() + threadIdx.x;
    int result = LK_MAX_SIDE, values[2][BATCH];
    const auto offset = [&](int i) { return static_cast<unsigned>(start + i * stride); };
    const auto advance = [&](int i, int value) {
        result = lk_sweep(result, value, i, length, last, pitch);
        if (!CODES) {
            args.distances[offset(i)] = result;
        } else if (result > 0) {
            args.codes[offset(i)] = -result;
        }
    };
    const auto load = [&](int first, int (&batch)[BATCH]) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            batch[i] = args.distances[offset(first + i)];
        }
    };
    /* The lines of a warp share their sectors, so each lane fetches another step for all. */
    const auto fetch = [&](int first) {
        prefetch_far(args.distances + offset(min(first + lane_index(), length - 1)));
    };

    const int whole = length - length % (2 * BATCH);
    if (whole) {
        load(0, values[0]);
        fetch(BATCH);
    }
#pragma unroll 1
    for (int first = 0; first < whole; first += 2 * BATCH) {
        fetch(first + AHEAD);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            load(half ? min(first + 2 * BATCH, whole - BATCH) : first + BATCH, values[1 - half]);
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                advance(first + half * BATCH + i, values[half][i]);
            }
        }
    }
#pragma unroll 4
    for (int i = whole; i < length; i++) {
        advance(i, args.distances[offset(i)]);
    }
}

template <bool CODES>
__global__ __launch_bounds__(WARP, 1) void sweep_kernel(const sweep_args args) {
    const int start = lk_line_start(args.lines, min(thread_number(), args.lines.count - 1));
    sweep<false>(args, start, args.lines.stride);
    sweep<CODES>(args, start + (args.lines.length - 1) * args.lines.stride, -args.lines.stride);
}

template <bool CODES> lk_status launch_sweep(const sweep_args &job, lk_target target) {
    const size_t table = sizeof(int16_t) * (job.lines.length + 1);
    const int threads = lk_min(WARP, static_cast<int>(TABLE_BYTES / table));
    const size_t bytes = sizeof(uint4) * table_vectors(job.lines.length, threads);
    return launch(sweep_kernel<CODES>, {lk_ceil_div(job.lines.count, threads), threads, bytes},
                  target, job);
}

} // namespace

lk_status lk_distance_codes_cuda(const lk_codes_args *args, lk_target target) {
    const int *side = args->shape.side, runs = side[2] / RUN;
    const size_t found_bytes = sizeof(int2) * LINE_WARPS * lk_ceil_div(side[2], WARP);
    LK_TRY(launch(nearest_kernel,
                  {lk_ceil_div(side[0] * side[1], LINE_WARPS), LINE_WARPS * WARP, found_bytes},
                  target, *args));
    const auto along = [&](int axis) {
        return sweep_args{lk_lines_along(args->shape, axis),
                          static_cast<uint16_t *>(args->workspace), args->out};
    };
    const bool in_runs = side[2] % RUN == 0 && runs >= WARP && runs <= MOST_RUNS;
    LK_TRY(in_runs ? launch(plane_kernel, {side[1], runs}, target, along(0))
                   : launch_sweep<false>(along(0), target));
    return launch_sweep<true>(along(1), target);
}
