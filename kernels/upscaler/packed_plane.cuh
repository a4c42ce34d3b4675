/* A packed float16 plane on a GPU, as whole pixels. */
#ifndef LK_UPSCALER_PACKED_PLANE_CUH
#define LK_UPSCALER_PACKED_PLANE_CUH

#include "core/image.h"

namespace lk {

/* `Texel` is uint32_t for two channels, and uint64_t for four. */
template <typename Texel> struct packed_plane {
    const Texel *texels;
    int pitch;

    __device__ __forceinline__ explicit packed_plane(const lk_image &image)
        : texels(static_cast<const Texel *>(image.data)),
          pitch(static_cast<int>(image.row_stride) >> sizeof(Texel) / 4) {}

    __device__ __forceinline__ const Texel *at(int x, int y) const {
        return &texels[y * pitch + x];
    }
};

} // namespace lk

#endif
