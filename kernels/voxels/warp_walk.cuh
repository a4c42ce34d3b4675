/* A warp following one ray, for rays that have nothing in common with their neighbours. A thread
   each would leave the longest ray's chain of loads to set the time.

   The warp takes a window of consecutive samples at once, and its lanes change roles:
     a lane for each sample   finds the density, and the light is scanned across the lanes;
     a lane for each visit    (a run of samples that share a voxel) reads that voxel's harmonics;
     a lane for each sample   interpolates the visits' colours, and works out its terms;
     a lane for each visit    sums the terms of its run, and emits them.
   The roles meet in shared memory. A voxel is read and written once a visit, not once a sample. */
#ifndef LK_VOXELS_WARP_WALK_CUH
#define LK_VOXELS_WARP_WALK_CUH

#include "core/launch.cuh"
#include "voxels/ray.h"

namespace lk {

/* A window spans at most 15.5 voxels, or has 16 samples. The first crosses at most 29 planes
   between cells, each of which changes four corners. */
constexpr int MOST_VISITS = 128;

__device__ __forceinline__ int window_samples(const lk_march &march) {
    return min(WARP, max(MOST_VISITS / 8, static_cast<int>(15.5f / march.step_size) + 1));
}

struct walk_memory {
    float4 colors[MOST_VISITS];
    float4 terms[2][WARP];
    int rows[MOST_VISITS];
    uint16_t runs[MOST_VISITS]; /* corner, first lane << 3, last lane << 8 */
    float weights[8][WARP + 1];
};

/* A lane's sample, as a pass sees it. */
struct lane_sample {
    lk_cell cell;
    lk_sample sample;
    lk_sums sums;  /* up to and including it */
    int visits[8]; /* -1 for an empty corner */
    float density[8];
};

template <typename Combine>
__device__ __forceinline__ float warp_scan(float value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const float earlier = __shfl_up_sync(ALL_LANES, value, distance);
        value = lane_index() >= distance ? combine(earlier, value) : value;
    }
    return value;
}

__device__ __forceinline__ float running_sum(float value) {
    return warp_scan(value, [](float a, float b) { return a + b; });
}

/* Lists the visits of the `shaded` lanes, and returns their number. */
__device__ __forceinline__ int list_visits(unsigned shaded, const int rows[8], lane_sample &own,
                                           walk_memory &memory) {
    const int lane = lane_index();
    const unsigned below = (1u << lane) - 1, through = below | 1u << lane;
    const bool is_shaded = shaded >> lane & 1;
    const int previous = 31 - __clz(shaded & below);
    int count = 0;
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        const int before = __shfl_sync(ALL_LANES, rows[corner], previous);
        const bool changed = is_shaded && (previous < 0 || before != rows[corner]);
        const bool starts = changed && rows[corner] >= 0;
        const unsigned later = __ballot_sync(ALL_LANES, changed) & ~through;
        const unsigned starters = __ballot_sync(ALL_LANES, starts);
        const int visit = count + __popc(starters & through) - 1;
        own.visits[corner] = is_shaded && rows[corner] >= 0 ? visit : -1;
        if (starts) {
            const int last = 31 - __clz(shaded & ((later & -later) - 1));
            memory.rows[visit] = rows[corner];
            memory.runs[visit] = corner | lane << 3 | last << 8;
        }
        count += __popc(starters);
    }
    __syncwarp();
    return count;
}

template <int BASIS>
__device__ __forceinline__ void color_visits(const lk_grid &grid, const lk_ray &ray, int count,
                                             lane_sample &own, walk_memory &memory) {
    float basis[LK_MAX_BASIS];
    lk_harmonics(ray.direction, basis);
    /* Later turns of the loop below would each wait for memory anew. */
    for (int visit = WARP + lane_index(); visit < count; visit += WARP) {
        const float *sh = grid.values.sh + static_cast<int64_t>(memory.rows[visit]) * 3 * BASIS;
        for (int column = 0; column < 3 * BASIS; column += 13) { /* every 64 bytes that it spans */
            prefetch_far(sh + column);
        }
    }
    for (int visit = lane_index(); visit < count; visit += WARP) {
        float color[3];
        lk_row_color(&grid, memory.rows[visit], BASIS, basis, color);
        memory.colors[visit] = {color[0], color[1], color[2], 0.0f};
    }
    __syncwarp();
    own.sample.color[0] = own.sample.color[1] = own.sample.color[2] = 0.5f;
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        if (own.visits[corner] >= 0) {
            const float4 color = memory.colors[own.visits[corner]];
            const float weight = lk_corner_weight(&own.cell, corner);
            own.sample.color[0] += weight * color.x;
            own.sample.color[1] += weight * color.y;
            own.sample.color[2] += weight * color.z;
        }
    }
}

template <typename Pass>
__device__ __forceinline__ void emit_visits(Pass &pass, int count, bool is_shaded,
                                            const lane_sample &own, walk_memory &memory) {
    constexpr int VECTORS = Pass::TERMS / 4;
    const int lane = lane_index();
    float terms[Pass::TERMS] = {};
    if (is_shaded) {
        pass.find_terms(own, memory, terms);
    }
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        memory.terms[i][lane] = {terms[4 * i], terms[4 * i + 1], terms[4 * i + 2],
                                 terms[4 * i + 3]};
    }
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        memory.weights[corner][lane] = lk_corner_weight(&own.cell, corner);
    }
    __syncwarp();
    for (int first = 0; first < count; first += WARP) {
        const int visit = min(first + lane, count - 1), run = memory.runs[visit];
        float sums[Pass::TERMS] = {};
#pragma unroll 1
        for (int at = run >> 3 & 31; at <= run >> 8; at++) {
            const float weight = memory.weights[run & 7][at];
#pragma unroll
            for (int i = 0; i < VECTORS; i++) {
                const float4 term = memory.terms[i][at];
                sums[4 * i] += weight * term.x;
                sums[4 * i + 1] += weight * term.y;
                sums[4 * i + 2] += weight * term.z;
                sums[4 * i + 3] += weight * term.w;
            }
        }
        pass.emit(first, min(count - first, WARP), memory.rows[visit], sums);
    }
}

/* Follows a ray from sample `first`, and returns its finished sums in every lane. A Pass has
     DEPTH, SPREAD                     whether those sums are wanted
     TERMS                             0, or 4 or 8 with the functions below
     announce(visits, memory)          called by all lanes, once a window's visits are listed
     find_terms(own, memory, terms)    called by the lanes whose samples count
     emit(first, count, row, sums)     called by all lanes; the first `count` hold a visit each */
template <int BASIS, typename Pass>
__device__ __forceinline__ lk_sums warp_walk(const lk_grid &grid, const lk_march &march,
                                             const lk_ray &ray, int first, bool sparsity,
                                             Pass &pass, walk_memory &memory) {
    const int lane = lane_index(), window = window_samples(march);
    lk_sums total = lk_no_sums();
    while (first < ray.count && !(total.light < march.stop_threshold)) {
        lane_sample own;
        const int index = first + lane;
        own.cell = lk_cell_of(&grid, &ray, index);
        const int empty = index < ray.count ? lk_empty_samples(&grid, &ray, &own.cell) : 1;
        const unsigned live = __ballot_sync(ALL_LANES, empty == 0);
        if (!(live & 0xf)) { /* a window that starts at a surface is more likely to finish it */
            first = live ? first + __ffs(live) - 1 : __reduce_max_sync(ALL_LANES, index + empty);
            continue;
        }
        first = __shfl_sync(ALL_LANES, index + max(empty, 1), window - 1);

        int rows[8];
#pragma unroll
        for (int corner = 0; corner < 8; corner++) {
            const int offset = lk_corner_offset(grid.shape, &own.cell, corner);
            rows[corner] = empty == 0 && lane < window ? lk_row_at(&grid, offset) : -1;
        }
#pragma unroll
        for (int corner = 0; corner < 8; corner++) {
            own.density[corner] = rows[corner] < 0 ? 0.0f : grid.values.density[rows[corner]];
        }
        const float sigma = lk_interpolate(&own.cell, own.density);
        const bool passed = sigma > march.sigma_threshold;
        if (!__any_sync(ALL_LANES, passed)) {
            continue;
        }
        own.sample = lk_absorb(&march, &ray, index, passed ? sigma : 0.0f);
        const float after =
            total.light * warp_scan(own.sample.passes, [](float a, float b) { return a * b; });
        const float before = __shfl_up_sync(ALL_LANES, after, 1);
        own.sample.before = lane == 0 ? total.light : before;
        const unsigned stops = __ballot_sync(ALL_LANES, passed && after < march.stop_threshold);
        const unsigned shaded = __ballot_sync(ALL_LANES, passed) & (stops ^ (stops - 1));
        const bool is_shaded = shaded >> lane & 1;

        const int visits = list_visits(shaded, rows, own, memory);
        if constexpr (Pass::TERMS > 0) {
            pass.announce(visits, memory);
        }
        color_visits<BASIS>(grid, ray, visits, own, memory);
        lk_sums alone = lk_no_sums();
        if (is_shaded) {
            lk_blend(&alone, &ray, &own.sample, sparsity);
        }
        const int last = 31 - __clz(shaded);
#pragma unroll
        for (int c = 0; c < 3; c++) {
            own.sums.color[c] = total.color[c] + running_sum(alone.color[c]);
            total.color[c] = __shfl_sync(ALL_LANES, own.sums.color[c], last);
        }
        if constexpr (Pass::DEPTH) {
            own.sums.depth = total.depth + running_sum(alone.depth);
            total.depth = __shfl_sync(ALL_LANES, own.sums.depth, last);
        }
        if constexpr (Pass::SPREAD) {
            own.sums.spread = total.spread + running_sum(alone.spread);
            total.spread = __shfl_sync(ALL_LANES, own.sums.spread, last);
        }
        own.sums.light = after;
        total.light = __shfl_sync(ALL_LANES, after, last);
        total.sparsity += alone.sparsity;
        if constexpr (Pass::TERMS > 0) {
            emit_visits(pass, visits, is_shaded, own, memory);
        }
        __syncwarp();
    }
    total.sparsity = sparsity ? warp_sum(total.sparsity) : 0.0f;
    lk_finish(&total, &march);
    return total;
}

} // namespace lk

#endif
