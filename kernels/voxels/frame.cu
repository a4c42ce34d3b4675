/* Images on the GPU; tile.cuh has the layout. A warp alternates between two jobs. Marching has a
   lane for each ray and needs densities alone; samples that absorb light are held in shared memory,
   as an index and a weight. When some ray can hold no more, shading.cuh colours them all.

   Every load is scattered, and L1's data stage bounds the kernel. */
#include "voxels/shading.cuh"
#include "voxels/tile.cuh"

namespace {

using namespace lk;

constexpr int RESIDENT_TILES = 8; /* on an H100, more lose in L1's hits what they hide of latency */

/* 0 for an empty voxel. Written plainly, each load would fetch the array's address again. */
__device__ __forceinline__ float density_of(const lk_grid &grid, int link) {
    float density;
    asm("{ .reg .pred p; setp.lt.u32 p, %2, %3; mov.f32 %0, 0f00000000;"
        "  @p ld.global.nc.f32 %0, [%1]; }"
        : "=&f"(density)
        : "l"(grid.values.density + link), "r"(link), "r"(grid.rows));
    return density;
}

/* Adds a window of samples to all of `sums` but the colour. Returns how many it put in `held`. */
__device__ __forceinline__ int take_window(const lk_frame_args &args, const lk_ray &ray,
                                           ray_cursor &cursor, lk_sums &sums, held_sample *held) {
    const lk_grid &grid = args.grid;
    ordered_cell cells[WINDOW];
    int links[WINDOW][8], count = 0;
    int common_bits = -1; /* of the last cell's links: negative if they all are */
    float density[WINDOW][8];
#pragma unroll
    for (int i = 0; i < WINDOW; i++) {
        cells[i] = ordered_cell_of(grid, ray, cursor.next + i);
#pragma unroll
        for (int corner = 0; corner < 8; corner++) {
            links[i][corner] = __ldg(at_corner(grid.links, grid.shape, cells[i], corner));
        }
    }
#pragma unroll
    for (int i = 0; i < WINDOW; i++) {
#pragma unroll
        for (int corner = 0; corner < 8; corner++) {
            density[i][corner] = density_of(grid, links[i][corner]);
            common_bits &= i == WINDOW - 1 ? links[i][corner] : -1;
        }
    }
    const auto has_stopped = [&] { return sums.light < args.march.stop_threshold; };
#pragma unroll
    for (int i = 0; i < WINDOW; i++) {
        const float sigma = interpolate(cells[i], density[i]);
        if (sigma > args.march.sigma_threshold && cursor.next + i < ray.count && !has_stopped()) {
            lk_sample sample = lk_absorb(&args.march, &ray, cursor.next + i, sigma);
            sample.before = sums.light;
            held[count++] = {lk_weight(&sample), sample.index};
            sums.depth += lk_depth_weight(&sample) * lk_distance(&ray, &sample);
            sums.light *= sample.passes;
        }
    }
    cursor.next = has_stopped() ? ray.count : cursor.next + WINDOW;
    cursor.inside = common_bits >= 0 && cursor.next < ray.count;
    return count;
}

template <int BASIS>
__global__
__launch_bounds__(TILE_THREADS,
                  RESIDENT_TILES) void frame_kernel(const __grid_constant__ lk_frame_args args) {
    __shared__ shading_memory warps[TILE_THREADS / WARP];
    shading_memory &memory = warps[warp_index()];
    const lk_grid &grid = args.grid;
    const auto [x, y] = own_pixel();
    const bool in_image = x < args.view.width && y < args.view.height;
    const lk_ray ray = pixel_ray(args, x, y);
    lk_harmonics(ray.direction, memory.basis[lane_index()]);
    ray_cursor cursor = first_cursor(grid, ray, in_image);
    lk_sums sums = lk_no_sums();
    const auto goes_on = [&] { return __any_sync(ALL_LANES, cursor.next < ray.count); };
    while (goes_on()) {
        int held = 0;
        do {
            skip_a_little(grid, ray, cursor);
            if (cursor.inside) {
                held += take_window(args, ray, cursor, sums, memory.held[lane_index()] + held);
            }
        } while (!__any_sync(ALL_LANES, held > MOST_HELD - WINDOW) && goes_on());
        shade<BASIS>(grid, ray, held, memory, sums.color);
    }
    if (in_image) {
        lk_finish(&sums, &args.march);
        const lk_line line = lk_faces_forward(&grid) ? lk_pixel_line(&args.view, x, y) : lk_line{};
        lk_store_sums(&grid, &args.march, &line, &sums, &args.out, y * args.view.width + x);
    }
}

} // namespace

lk_status lk_voxel_frame_cuda(const lk_frame_args *args, lk_target target) {
    const int basis = args->grid.basis;
    const auto kernel = basis == 9   ? frame_kernel<9>
                        : basis == 4 ? frame_kernel<4>
                                     : frame_kernel<1>;
    return launch(kernel, tiles_of(args->view), target, *args);
}
