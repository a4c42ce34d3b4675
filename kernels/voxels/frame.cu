/* A camera's rays on the GPU. A thread owns a pixel, and a warp a tile of 8x4, whose rays meet the
   same voxels at about the same time and so share cache lines.

   Each turn, every lane skips or takes one sample. The corners that changed since a lane's last
   colour, about three of eight, are listed and then coloured by all lanes alike, so that the costly
   part runs with full warps. Colours wait in shared memory. */
#include "core/launch.cuh"
#include "voxels/pixel.h"

namespace {

using namespace lk;

constexpr int TILE_WIDTH = 8, TILE_HEIGHT = 8, THREADS = TILE_WIDTH * TILE_HEIGHT;

__device__ __forceinline__ int2 own_pixel() {
    return {static_cast<int>(blockIdx.x * TILE_WIDTH + threadIdx.x % TILE_WIDTH),
            static_cast<int>(blockIdx.y * TILE_HEIGHT + threadIdx.x / TILE_WIDTH)};
}

struct tile_memory {
    float4 colors[8][WARP];
    int rows[8 * WARP];
    uint8_t places[8 * WARP]; /* of those rows in `colors` */
};

/* Colours each lane's `wanted` corners. */
template <int BASIS>
__device__ __forceinline__ void color_corners(const lk_grid &grid, const lk_ray &ray,
                                              const lk_corners &corners, unsigned wanted,
                                              tile_memory &memory) {
    const int lane = lane_index();
    int count = 0;
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        const bool listed = (wanted >> corner & 1) && corners.rows[corner] >= 0;
        const unsigned lanes = __ballot_sync(ALL_LANES, listed);
        if (listed) {
            const int at = count + __popc(lanes & ((1u << lane) - 1));
            memory.rows[at] = corners.rows[corner];
            memory.places[at] = corner * WARP + lane;
        }
        count += __popc(lanes);
    }
    __syncwarp();
    for (int first = 0; first < count; first += WARP) {
        const int at = min(first + lane, count - 1), place = memory.places[at];
        float direction[3], basis[LK_MAX_BASIS], color[3];
        for (int a = 0; a < 3; a++) {
            direction[a] = __shfl_sync(ALL_LANES, ray.direction[a], place % WARP);
        }
        lk_harmonics(direction, basis);
        lk_row_color(&grid, memory.rows[at], BASIS, basis, color);
        if (first + lane < count) {
            memory.colors[place / WARP][place % WARP] = {color[0], color[1], color[2], 0.0f};
        }
    }
    __syncwarp();
}

template <int BASIS>
__global__
__launch_bounds__(THREADS) void frame_kernel(const __grid_constant__ lk_frame_args args) {
    __shared__ tile_memory tiles[THREADS / WARP];
    tile_memory &memory = tiles[warp_index()];
    const lk_grid &grid = args.grid;
    const auto [x, y] = own_pixel();
    const bool in_image = x < args.view.width && y < args.view.height;
    const lk_ray ray = lk_pixel_ray(&args, x, y);
    lk_corners corners = lk_no_corners();
    lk_sums sums = lk_no_sums();
    lk_cell cell;
    int next = lk_next_sample(&grid, &ray, in_image ? 0 : ray.count, &cell);
    while (__any_sync(ALL_LANES, next < ray.count)) {
        float sigma = 0.0f;
        if (next < ray.count) {
            cell = lk_cell_of(&grid, &ray, next);
            const int empty = lk_empty_samples(&grid, &ray, &cell);
            sigma = empty ? 0.0f : lk_enter_cell(&grid, &cell, &corners);
            next += max(empty, 1);
        }
        const bool found = sigma > args.march.sigma_threshold;
        if (!__any_sync(ALL_LANES, found)) {
            continue;
        }
        color_corners<BASIS>(grid, ray, corners, found ? corners.uncolored : 0, memory);
        if (found) {
            lk_sample sample = lk_absorb(&args.march, &ray, next - 1, sigma);
            sample.before = sums.light;
            sample.color[0] = sample.color[1] = sample.color[2] = 0.5f;
#pragma unroll
            for (int corner = 0; corner < 8; corner++) {
                if (corners.rows[corner] >= 0) {
                    const float4 color = memory.colors[corner][lane_index()];
                    const float weight = lk_corner_weight(&cell, corner);
                    sample.color[0] += weight * color.x;
                    sample.color[1] += weight * color.y;
                    sample.color[2] += weight * color.z;
                }
            }
            lk_blend(&sums, &ray, &sample, false);
            next = sums.light < args.march.stop_threshold ? ray.count : next;
            corners.uncolored = 0;
        }
    }
    if (in_image) {
        lk_finish(&sums, &args.march);
        const lk_line line = lk_faces_forward(&grid) ? lk_pixel_line(&args.view, x, y) : lk_line{};
        lk_store_sums(&grid, &args.march, &line, &sums, &args.out, y * args.view.width + x);
    }
}

__global__
__launch_bounds__(THREADS) void weights_kernel(const __grid_constant__ lk_frame_args args) {
    const auto [x, y] = own_pixel();
    if (x < args.view.width && y < args.view.height) {
        lk_weigh_pixel(&args, x, y);
    }
}

launch_shape tiles(const lk_view &view) {
    return {lk_ceil_div(view.width, TILE_WIDTH), THREADS, 0, lk_ceil_div(view.height, TILE_HEIGHT)};
}

} // namespace

lk_status lk_voxel_frame_cuda(const lk_frame_args *args, lk_target target) {
    const int basis = args->grid.basis;
    const auto kernel = basis == 9   ? frame_kernel<9>
                        : basis == 4 ? frame_kernel<4>
                                     : frame_kernel<1>;
    return launch(kernel, tiles(args->view), target, *args);
}

lk_status lk_voxel_weights_cuda(const lk_frame_args *args, lk_target target) {
    return launch(weights_kernel, tiles(args->view), target, *args);
}
