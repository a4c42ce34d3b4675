/* What the spheres' GPU kernels share. */
#ifndef LK_SPHERES_DEVICE_CUH
#define LK_SPHERES_DEVICE_CUH

#include "core/launch.cuh"
#include "spheres/stages.h"

namespace lk {

static_assert(LK_TILE_PIXELS == WARP);

/* With the projection and the falloff as constants, which take no registers. */
template <bool Orthographic>
__device__ __forceinline__ lk_lens lens_of(const lk_trace &trace, int view) {
    lk_lens lens = trace.views[view].lens;
    lens.orthographic = Orthographic;
    lens.shift = Orthographic ? lens.shift : 0.0f;
    lens.falloff = trace.falloff;
    return lens;
}

/* 0 for a channel that does not exist. */
__device__ __forceinline__ float feature_of(const lk_sphere_scene &scene, int view, int sphere,
                                            int channel) {
    return channel >= 0 && channel < scene.channels
               ? __ldg(lk_sphere_at(scene.features, view, sphere) +
                       channel * scene.features.channel)
               : 0.0f;
}

/* Clears the highest bit that is set, and returns its number. */
__device__ __forceinline__ int take_bit(uint32_t &bits) {
#ifdef __CUDA_ARCH__
    int number;
    uint32_t below;
    asm("bfind.u32 %0, %1;" : "=r"(number) : "r"(bits));
    asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(below) : "r"(number));
#else
    const int number = 31 - __builtin_clz(bits);
    const uint32_t below = (1u << number) - 1;
#endif
    bits &= below;
    return number;
}

} // namespace lk

#endif
