/* What the GPU's kernels on a camera's rays share. A block owns a tile of pixels, and a thread one
   ray, which it marches a window of samples at a time so that their loads overlap. */
#ifndef LK_VOXELS_TILE_CUH
#define LK_VOXELS_TILE_CUH

#include "core/launch.cuh"
#include "voxels/ray.h"

namespace lk {

/* Tiles are tall because z, along which voxels share cache lines, most often points up. */
constexpr int TILE_WIDTH = 4, TILE_HEIGHT = 16, TILE_THREADS = TILE_WIDTH * TILE_HEIGHT;

/* Both are the best on an H100. Bounding the skips between windows keeps a ray in empty space from
   holding up the rest of its warp. */
constexpr int WINDOW = 4, MOST_SKIPS = 5;

inline launch_shape tiles_of(const lk_view &view) {
    return {lk_ceil_div(view.width, TILE_WIDTH), TILE_THREADS, 0,
            lk_ceil_div(view.height, TILE_HEIGHT)};
}

/* A warp has two columns, and each four lanes a square. Rows of tiles go from the middle outward,
   which leaves the cheapest for the end. */
__device__ __forceinline__ int2 own_pixel() {
    const unsigned middle = gridDim.y / 2, away = (blockIdx.y + 1) / 2, thread = threadIdx.x;
    const unsigned row = blockIdx.y % 2 ? middle - away : middle + away;
    return {static_cast<int>(blockIdx.x * TILE_WIDTH + (thread >> 1 & 1) + (thread >> 4 & 2)),
            static_cast<int>(row * TILE_HEIGHT + (thread & 1) + (thread >> 1 & 14))};
}

__device__ __forceinline__ lk_ray pixel_ray(const lk_frame_args &args, int x, int y) {
    const lk_line line = lk_pixel_line(&args.view, x, y);
    return lk_cast(&args.grid, &args.march, &line);
}

/* Where a ray has got to. */
struct ray_cursor {
    int next;
    bool inside; /* that sample is unlikely to be empty, so a window starts there */
};

__device__ __forceinline__ ray_cursor first_cursor(const lk_grid &grid, const lk_ray &ray,
                                                   bool in_image) {
    lk_cell cell;
    const int first = lk_next_sample(&grid, &ray, in_image ? 0 : ray.count, &cell);
    return {first, first < ray.count};
}

/* The whole warp calls it, and leaves it together. */
__device__ __forceinline__ void skip_a_little(const lk_grid &grid, const lk_ray &ray,
                                              ray_cursor &cursor) {
#pragma unroll 1
    for (int i = 0; i < MOST_SKIPS && !cursor.inside && cursor.next < ray.count; i++) {
        const lk_cell cell = lk_cell_of(&grid, &ray, cursor.next);
        const int empty = lk_empty_samples(&grid, &ray, &cell);
        cursor = {cursor.next + empty, empty == 0};
    }
    __syncwarp();
}

/* A cell whose corners are numbered from the lowest, x in bit 2. Unlike lk_cell's, those along z
   are next to each other in memory, which halves the addresses. */
struct ordered_cell {
    int offset;
    float high[3]; /* the weight of the upper coordinate */
};

/* Past the ray's end, it is a cell on the grid's border. */
__device__ __forceinline__ ordered_cell ordered_cell_of(const lk_grid &grid, const lk_ray &ray,
                                                        int index) {
    const lk_cell cell = lk_cell_of(&grid, &ray, index);
    ordered_cell ordered;
    ordered.offset = lk_offset(grid.shape, cell.low[0], cell.low[1], cell.low[2]);
#pragma unroll
    for (int a = 0; a < 3; a++) {
        const float last = static_cast<float>(grid.shape.side[a] - 1);
        ordered.high[a] = lk_clamp(cell.position[a], 0.0f, last) - static_cast<float>(cell.low[a]);
    }
    return ordered;
}

template <typename T>
__device__ __forceinline__ T *at_corner(T *volume, lk_shape shape, const ordered_cell &cell,
                                        int corner) {
    return volume + cell.offset + lk_offset(shape, corner >> 2, corner >> 1 & 1, 0) + corner % 2;
}

/* It uses up `values`. */
__device__ __forceinline__ float interpolate(const ordered_cell &cell, float (&values)[8]) {
#pragma unroll
    for (int a = 0; a < 3; a++) {
#pragma unroll
        for (int i = 0; i < 4 >> a; i++) {
            values[i] = fmaf(cell.high[a], values[i + (4 >> a)], (1.0f - cell.high[a]) * values[i]);
        }
    }
    return values[0];
}

} // namespace lk

#endif
