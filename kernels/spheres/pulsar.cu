/* Pulsar's cameras on the GPU: a block for each view, and a thread for each entry of its gradient.
   Spills are allowed: a call runs a handful of threads. */
#include "core/launch.cuh"
#include "spheres/pulsar.h"

namespace {

__global__ void cameras_kernel(const __grid_constant__ lk_pulsar_args args) {
    const int view = static_cast<int>(blockIdx.x);
    if (args.to_vectors) {
        lk_pull_back_camera(&args, view, static_cast<int>(threadIdx.x));
    } else {
        int32_t focal = 0;
        atomicOr(&args.status[0], lk_convert_camera(&args, view, &focal));
        atomicMax(&args.status[1], focal); /* floats that are not negative order as their bits do */
    }
}

} // namespace

lk_status lk_convert_cameras_cuda(const lk_pulsar_args *args, lk_target target) {
    return lk::launch(cameras_kernel, {args->views, args->to_vectors ? args->length : 1}, target,
                      *args);
}
