/* Lists of rays on the GPU, a warp for each: see warp_walk.cuh. The backward pass walks again, and
   adds each visit's row with one atomic instruction, a lane for each column. */
#include "voxels/gradient.h"
#include "voxels/warp_walk.cuh"

namespace {

using namespace lk;

constexpr int WARPS = 2;

struct forward_pass {
    static constexpr int TERMS = 0;
    static constexpr bool DEPTH = true, SPREAD = false;
};

template <int BASIS> struct backward_pass {
    static constexpr int TERMS = 4, WIDTH = 3 * BASIS;
    static constexpr bool DEPTH = true, SPREAD = false;
    const lk_rays_args &args;
    const lk_ray &ray;
    lk_demand demand;
    float harmonic, to_harmonic; /* of this lane's column */
    float to_ray[LK_RAY_TERMS];

    __device__ __forceinline__ void announce(int, const walk_memory &) const {}

    __device__ __forceinline__ void find_terms(const lane_sample &own, const walk_memory &memory,
                                               float terms[TERMS]) {
        const float thickness = lk_sample_gradient(&demand, &ray, &own.sample, &own.sums, terms);
        if (args.to_origins) {
            float pulls[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float4 color = own.visits[i] < 0 ? float4{} : memory.colors[own.visits[i]];
                pulls[i] = terms[0] * color.x + terms[1] * color.y + terms[2] * color.z +
                           terms[3] * own.density[i];
            }
            lk_add_ray_terms(&args.grid, &demand, &own.cell, &own.sample, thickness, pulls, to_ray);
        }
    }

    __device__ __forceinline__ void emit(int, int count, int own_row, const float sums[TERMS]) {
        const int column = lane_index(), term = column / BASIS;
        if (args.touched) {
            args.touched[own_row] = 1;
        }
        const bool wanted =
            column <= WIDTH && (column < WIDTH ? args.to_grid.sh : args.to_grid.density);
#pragma unroll 4
        for (int visit = 0; visit < count; visit++) {
            const int row = __shfl_sync(ALL_LANES, own_row, visit);
            float sum = 0.0f;
#pragma unroll
            for (int i = 0; i < TERMS; i++) {
                const float theirs = __shfl_sync(ALL_LANES, sums[i], visit);
                sum = i == term ? theirs : sum;
            }
            if (wanted) {
                atomicAdd(lk_column(args.to_grid, WIDTH, row, column), harmonic * sum);
            }
            if (args.to_origins && column < WIDTH) {
                to_harmonic += sum * __ldg(lk_column(args.grid.values, WIDTH, row, column));
            }
        }
    }
};

__device__ __forceinline__ lk_ray listed_ray(const lk_rays_args &args, int64_t index) {
    const lk_line line = lk_listed_line(&args, index);
    return lk_cast(&args.grid, &args.march, &line);
}

template <int BASIS>
__global__ __launch_bounds__(WARPS *WARP,
                             1) void rays_kernel(const __grid_constant__ lk_rays_args args) {
    __shared__ walk_memory memory[WARPS];
    const int index = static_cast<int>(blockIdx.x) * WARPS + warp_index();
    if (index < args.count) {
        forward_pass pass;
        const lk_sums sums = warp_walk<BASIS>(args.grid, args.march, listed_ray(args, index), 0,
                                              args.results.sparsity, pass, memory[warp_index()]);
        if (lane_index() == 0) {
            const lk_line line = lk_listed_line(&args, index);
            lk_store_sums(&args.grid, &args.march, &line, &sums, &args.results, index);
        }
    }
}

template <int BASIS>
__device__ __forceinline__ void pull_back(const lk_rays_args &args, int index,
                                          walk_memory &memory) {
    const lk_ray ray = listed_ray(args, index);
    const int column = lane_index();
    backward_pass<BASIS> pass = {args, ray, lk_demand_of(&args, index), 1.0f, 0.0f, {}};
    float basis[LK_MAX_BASIS];
    lk_harmonics(ray.direction, basis);
#pragma unroll
    for (int k = 0; k < BASIS; k++) {
        pass.harmonic = column < 3 * BASIS && column % BASIS == k ? basis[k] : pass.harmonic;
    }
    warp_walk<BASIS>(args.grid, args.march, ray, 0, false, pass, memory);
    if (args.to_origins) {
#pragma unroll
        for (int i = 0; i < LK_TO_BASIS + BASIS; i++) {
            const bool own_harmonic = i >= LK_TO_BASIS && column % BASIS == i - LK_TO_BASIS;
            pass.to_ray[i] = warp_sum(own_harmonic ? pass.to_harmonic : pass.to_ray[i]);
        }
        if (column == 0) {
            lk_cast_backward(&args, index, &ray, pass.to_ray);
        }
    }
}

/* A column is always added to by the same lane, so a lone warp repeats bit for bit. */
template <int BASIS>
__global__ __launch_bounds__(WARPS *WARP,
                             1) void backward_kernel(const __grid_constant__ lk_rays_args args) {
    __shared__ walk_memory memory[WARPS];
    const int first = static_cast<int>(blockIdx.x) * WARPS + warp_index();
    for (int i = first; i < (args.in_order ? args.count : min(first + 1, args.count)); i++) {
        pull_back<BASIS>(args, i, memory[warp_index()]);
    }
}

lk_status launch_rays(void (*kernel)(lk_rays_args), const lk_rays_args &args, lk_target target) {
    const launch_shape spread = {lk_ceil_div(args.count, WARPS), WARPS * WARP};
    return args.count == 0
               ? LK_OK
               : launch(kernel, args.in_order ? launch_shape{1, WARP} : spread, target, args);
}

} // namespace

lk_status lk_voxel_rays_cuda(const lk_rays_args *args, lk_target target) {
    const int basis = args->grid.basis;
    return launch_rays(basis == 9   ? rays_kernel<9>
                       : basis == 4 ? rays_kernel<4>
                                    : rays_kernel<1>,
                       *args, target);
}

lk_status lk_voxel_rays_backward_cuda(const lk_rays_args *args, lk_target target) {
    const int basis = args->grid.basis;
    return launch_rays(basis == 9   ? backward_kernel<9>
                       : basis == 4 ? backward_kernel<4>
                                    : backward_kernel<1>,
                       *args, target);
}
