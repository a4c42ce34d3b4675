/* Binning on the GPU: a thread finds each sphere's cell, a stable radix sort orders them, and a
   thread then stores each sphere in its place or finds a cell's start. Bytes bound it.
   Contraction is off, so that both passes give a sphere the same box. */
#include "core/launch.cuh"
#include "spheres/stages.h"

namespace {

using namespace lk;

constexpr int THREADS = 256;

/* Cameras on the host travel as kernel arguments, which a graph can capture and no copy waits for.
 */
struct camera_upload {
    static constexpr int MOST = 32;
    float values[MOST * LK_CAMERA_FLOATS];
    float *to;
    const float *poses;
};

__global__ void upload_kernel(const __grid_constant__ camera_upload upload) {
    const bool replaced = upload.poses && threadIdx.x % LK_CAMERA_FLOATS < LK_POSE_FLOATS;
    upload.to[threadIdx.x] = replaced ? upload.poses[threadIdx.x] : upload.values[threadIdx.x];
}

lk_status store_cameras(const lk_draw_args &args, lk_target target) {
    const int views = args.call.scene.views;
    if (!args.call.cameras_on_host) {
        return cudaMemcpyAsync(args.trace.cameras, args.call.cameras, sizeof(lk_camera) * views,
                               cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(target.stream));
    }
    for (int first = 0; first < views; first += camera_upload::MOST) {
        const int count = lk_min(camera_upload::MOST, views - first);
        camera_upload upload = {{},
                                reinterpret_cast<float *>(&args.trace.cameras[first]),
                                args.call.poses ? args.call.poses + first * LK_CAMERA_FLOATS
                                                : nullptr};
        memcpy(upload.values, &args.call.cameras[first], sizeof(lk_camera) * count);
        LK_TRY(launch(upload_kernel, {1, count * LK_CAMERA_FLOATS}, target, upload));
    }
    return LK_OK;
}

__global__
__launch_bounds__(THREADS) void find_cells_kernel(const __grid_constant__ lk_draw_args args) {
    const int item = thread_number();
    if (item < args.sort.count) {
        args.sort.keys[0][item] = lk_bin(&args.call.scene, &args.trace, item).cell;
        args.sort.values[0][item] = item;
    }
}

/* The searches come first in the grid, since they take longest. */
__global__
__launch_bounds__(THREADS) void store_sorted_kernel(const __grid_constant__ lk_draw_args args) {
    const uint32_t cells = args.call.scene.views * lk_view_cells(&args.trace),
                   number = thread_number();
    const uint32_t *keys = args.sort.keys[0];
    if (number <= cells) {
        int low = 0, high = args.sort.count;
        while (low < high) {
            const int middle = low + (high - low) / 2;
            if (keys[middle] < number) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        args.trace.starts[number] = low;
    } else if (const int place = number - cells - 1;
               place < args.sort.count && keys[place] < cells) {
        lk_store_binned(&args.call.scene, &args.trace, place, args.sort.values[0][place]);
    }
}

__global__
__launch_bounds__(THREADS) void check_kernel(const __grid_constant__ lk_spheres_check_args args) {
    const int view = thread_number() / args.scene.count,
              sphere = thread_number() % args.scene.count;
    const int problems = view < args.scene.views ? lk_problems_of(&args.scene, view, sphere) : 0;
    if (problems != 0) {
        atomicOr(args.problems, problems);
    }
}

} // namespace

lk_status lk_sort_spheres_cuda(const lk_draw_args *args, lk_target target) {
    lk_draw_args sorted = *args;
    LK_TRY(store_cameras(*args, target));
    if (args->sort.count > 0) {
        LK_TRY(launch(find_cells_kernel, {lk_ceil_div(args->sort.count, THREADS), THREADS}, target,
                      *args));
        LK_TRY(lk_sort_pairs_cuda(&sorted.sort, target));
    }
    const int threads = args->call.scene.views * lk_view_cells(&args->trace) + 1 + args->sort.count;
    return launch(store_sorted_kernel, {lk_ceil_div(threads, THREADS), THREADS}, target, sorted);
}

lk_status lk_check_spheres_cuda(const lk_spheres_check_args *args, lk_target target) {
    return launch(check_kernel,
                  {lk_ceil_div(args->scene.views * args->scene.count, THREADS), THREADS}, target,
                  *args);
}
