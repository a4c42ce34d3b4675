/* A warp colouring the samples that its rays have put aside. It has a lane for each sample, ray
   after ray, and in between a lane for each visit: a run of samples that share a voxel, whose
   harmonics are read once. So the costly part runs with full warps, however the rays differ. */
#ifndef LK_VOXELS_SHADING_CUH
#define LK_VOXELS_SHADING_CUH

#include "core/launch.cuh"
#include "voxels/ray.h"

namespace lk {

/* Holding more lengthens the visits, but takes shared memory from L1. The best on an H100. */
constexpr int MOST_HELD = 12;
constexpr int VISIT_SLOTS = 128, MOST_SHIFT = 3;

struct __align__(8) held_sample {
    float weight;
    int index;
};

struct __align__(8) visit {
    int row, owner;
};

struct shading_memory {
    union {
        visit wanted;
        float2 red_green;
    } visits[VISIT_SLOTS];
    held_sample held[WARP][MOST_HELD + 1]; /* one more spreads the banks */
    float blue[VISIT_SLOTS];
    float basis[WARP][LK_MAX_BASIS];
    uint8_t owners[WARP * MOST_HELD]; /* the lane of each held sample, ray after ray */
};

/* As lk_row_color, with `basis` in shared memory. That reads the aligned vectors that cover a row
   of 27 floats and shifts them in registers; shifting the basis instead costs nothing here. */
template <int BASIS>
__device__ __forceinline__ void row_color(const lk_grid &grid, int row, const float *basis,
                                          float color[3]) {
    if constexpr (BASIS < LK_MAX_BASIS) {
        lk_row_color(&grid, row, BASIS, basis, color);
        return;
    }
    const float *sh = grid.values.sh + static_cast<int64_t>(row) * LK_MAX_WIDTH;
    color[0] = color[1] = color[2] = 0.0f;
    if (!lk_is_aligned(grid.values.sh, sizeof(float4)) || row == grid.rows - 1) {
#pragma unroll 1
        for (int k = 0; k < BASIS; k++) {
#pragma unroll
            for (int c = 0; c < 3; c++) {
                color[c] = fmaf(basis[k], sh[c * BASIS + k], color[c]);
            }
        }
        return;
    }
    const int shift = -row & 3;
    float loaded[32];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float4 vector = {};
        if (i < 7 || shift > 1) {
            vector = __ldg(reinterpret_cast<const float4 *>(sh - shift) + i);
        }
        memcpy(&loaded[4 * i], &vector, sizeof vector);
    }
#pragma unroll
    for (int k = 0; k < BASIS + MOST_SHIFT; k++) {
        if ((k >= MOST_SHIFT || k >= shift) && (k < BASIS || k - BASIS < shift)) {
            const float function = basis[k - shift];
#pragma unroll
            for (int c = 0; c < 3; c++) {
                color[c] = fmaf(function, loaded[c * BASIS + k], color[c]);
            }
        }
    }
}

/* A bit for each corner whose voxel the lane before does not have. */
__device__ __forceinline__ unsigned changed_corners(const int rows[8]) {
    unsigned changed = 0;
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        changed |= (__shfl_up_sync(ALL_LANES, rows[corner], 1) != rows[corner]) << corner;
    }
    return changed;
}

/* Lists a visit for each of the `fresh` corners, and returns their number. `slots` get the latest
   visit to each corner, from this lane or an earlier one. */
__device__ __forceinline__ int list_fresh(unsigned fresh, const int rows[8], int owner,
                                          shading_memory &memory, int slots[8]) {
    const unsigned up_to_own = ALL_LANES >> (WARP - 1 - lane_index());
    int count = 0;
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        const bool listed = fresh >> corner & 1;
        const unsigned lanes = __ballot_sync(ALL_LANES, listed);
        slots[corner] = count + __popc(lanes & up_to_own) - 1;
        if (listed) {
            memory.visits[slots[corner]].wanted = {rows[corner], owner};
        }
        count += __popc(lanes);
    }
    return count;
}

/* Finds the colour, before clamping, of each lane's cell, and returns how many lanes it could take:
   at most `lanes`. `continues` says that the lane before has a sample of the same `owner`. */
template <int BASIS>
__device__ __forceinline__ int color_cells(const lk_grid &grid, const lk_cell &cell, int owner,
                                           bool continues, int lanes, shading_memory &memory,
                                           float color[3]) {
    int rows[8], slots[8];
    unsigned filled = 0;
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        rows[corner] = __ldg(grid.links + lk_corner_offset(grid.shape, &cell, corner));
        filled |= (static_cast<unsigned>(rows[corner]) < grid.rows) << corner;
    }
    const unsigned fresh = filled & (changed_corners(rows) | (continues ? 0 : 255));
    if (__reduce_add_sync(ALL_LANES, __popc(fresh)) > VISIT_SLOTS) {
        const bool fits = running_count(__popc(fresh)) <= VISIT_SLOTS;
        lanes = min(lanes, __popc(__ballot_sync(ALL_LANES, fits)));
    }
    filled = lane_index() < lanes ? filled : 0;
    const int count = list_fresh(fresh & filled, rows, owner, memory, slots);
    __syncwarp();
#pragma unroll 1
    for (int slot = lane_index(); slot < count; slot += WARP) {
        const visit wanted = memory.visits[slot].wanted;
        float found[3];
        row_color<BASIS>(grid, wanted.row, memory.basis[wanted.owner], found);
        memory.visits[slot].red_green = {found[0], found[1]};
        memory.blue[slot] = found[2];
    }
    __syncwarp();
    color[0] = color[1] = color[2] = 0.5f;
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        if (filled >> corner & 1) {
            const float2 red_green = memory.visits[slots[corner]].red_green;
            const float weight = lk_corner_weight(&cell, corner);
            color[0] += weight * red_green.x;
            color[1] += weight * red_green.y;
            color[2] += weight * memory.blue[slots[corner]];
        }
    }
    __syncwarp();
    return lanes;
}

/* Adds the colours of each lane's `held` samples to its `sums`. */
template <int BASIS>
__device__ __forceinline__ void shade(const lk_grid &grid, const lk_ray &own, int held,
                                      shading_memory &memory, float sums[3]) {
    const int lane = lane_index(), end = running_count(held), begin = end - held;
    const int total = __shfl_sync(ALL_LANES, end, WARP - 1);
#pragma unroll
    for (int i = 0; i < MOST_HELD; i++) {
        if (i < held) {
            memory.owners[begin + i] = lane;
        }
    }
    __syncwarp();
    for (int first = 0; first < total;) {
        const int at = min(first + lane, total - 1), owner = memory.owners[at];
        const int ordinal = at - __shfl_sync(ALL_LANES, begin, owner);
        const int earlier = min(ordinal, lane); /* lanes with samples of the same ray */
        const held_sample sample = memory.held[owner][ordinal];
        lk_ray ray;
#pragma unroll
        for (int a = 0; a < 3; a++) {
            ray.start[a] = __shfl_sync(ALL_LANES, own.start[a], owner);
            ray.step[a] = __shfl_sync(ALL_LANES, own.step[a], owner);
        }
        float color[3];
        const int taken = color_cells<BASIS>(grid, lk_cell_of(&grid, &ray, sample.index), owner,
                                             earlier > 0, min(WARP, total - first), memory, color);
        /* Each ray's last lane gets their sum, and hands it to the ray's own. */
        const int last = min(end, first + taken) - 1;
#pragma unroll
        for (int c = 0; c < 3; c++) {
            float sum = sample.weight * lk_larger(color[c], 0.0f);
#pragma unroll
            for (int distance = 1; distance < MOST_HELD; distance *= 2) {
                const float before = __shfl_up_sync(ALL_LANES, sum, distance);
                sum += earlier >= distance ? before : 0.0f;
            }
            sum = __shfl_sync(ALL_LANES, sum, last - first);
            sums[c] += last >= max(begin, first) ? sum : 0.0f;
        }
        first += taken;
    }
}

} // namespace lk

#endif
