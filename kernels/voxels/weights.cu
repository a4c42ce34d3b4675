/* Maximum weights on the GPU; tile.cuh has the layout. A sample reads its cell's eight densities,
   and then its eight weights, of which few need an atomic. A warp's lanes lie on about seven lines
   of a volume, and L1's data stage bounds the kernel. */
#include "voxels/tile.cuh"

namespace {

using namespace lk;

constexpr int RESIDENT_TILES = 12; /* which allows 80 registers */

/* All are read before any is raised, so that the reads overlap. */
__device__ __forceinline__ void raise_corners(const lk_frame_args &args, const ordered_cell &cell,
                                              float weight) {
    float seen[8];
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        seen[corner] = *at_corner(args.weights, args.grid.shape, cell, corner);
    }
#pragma unroll
    for (int corner = 0; corner < 8; corner++) {
        if (seen[corner] < weight) { /* which is positive, so its bits order like an integer's */
            float *raised = at_corner(args.weights, args.grid.shape, cell, corner);
            atomicMax(reinterpret_cast<int *>(raised), __float_as_int(weight));
        }
    }
}

__global__
__launch_bounds__(TILE_THREADS,
                  RESIDENT_TILES) void weights_kernel(const __grid_constant__ lk_frame_args args) {
    const lk_grid &grid = args.grid;
    const auto [x, y] = own_pixel();
    const bool in_image = x < args.view.width && y < args.view.height;
    const lk_ray ray = pixel_ray(args, x, y);
    ray_cursor cursor = first_cursor(grid, ray, in_image);
    float light = 1.0f, last_weight = 0.0f;
    int last_offset = 0;
    bool stopped = false;
    while (__any_sync(ALL_LANES, cursor.next < ray.count)) {
        skip_a_little(grid, ray, cursor);
        if (!cursor.inside) {
            continue;
        }
        ordered_cell cells[WINDOW];
        float density[WINDOW][8], weights[WINDOW], sigma;
#pragma unroll
        for (int i = 0; i < WINDOW; i++) {
            cells[i] = ordered_cell_of(grid, ray, cursor.next + i);
#pragma unroll
            for (int corner = 0; corner < 8; corner++) {
                density[i][corner] =
                    __ldg(at_corner(grid.values.density, grid.shape, cells[i], corner));
            }
        }
#pragma unroll
        for (int i = 0; i < WINDOW; i++) {
            const int index = cursor.next + i;
            sigma = interpolate(cells[i], density[i]);
            const bool counts = sigma > args.march.sigma_threshold && index < ray.count && !stopped;
            const float passes = counts ? lk_transmittance(sigma, ray.length) : 1.0f;
            weights[i] = light * (1.0f - passes);
            light *= passes;
            stopped |= light < args.march.stop_threshold && index < ray.count - 1;
        }
#pragma unroll
        for (int i = 0; i < WINDOW; i++) {
            if (weights[i] > (cells[i].offset == last_offset ? last_weight : 0.0f)) {
                raise_corners(args, cells[i], weights[i]);
            }
            last_offset = cells[i].offset;
            last_weight = weights[i];
        }
        cursor.next = stopped ? ray.count : cursor.next + WINDOW;
        cursor.inside = sigma > 0.0f && cursor.next < ray.count;
    }
    if (in_image && !stopped && args.march.last_sample_opaque && ray.count > 0) {
        raise_corners(args, ordered_cell_of(grid, ray, ray.count - 1), 1.0f);
    }
}

} // namespace

lk_status lk_voxel_weights_cuda(const lk_frame_args *args, lk_target target) {
    return launch(weights_kernel, tiles_of(args->view), target, *args);
}
