/* Dilation on the GPU. A thread owns one word of a line along z, and walks SLABS slabs along x with
   the last two in registers. It reads the lines on either side too, which its block has in L1, and
   gets the bytes beside its word from the neighbouring lanes. Two bytes a voxel bound it. */
#include "core/launch.cuh"
#include "voxels/voxels.h"

namespace {

using namespace lk;

/* On an H100, longer walks lose more by scattering the accesses than they save in reads from L2. */
constexpr int THREADS = 256, SLABS = 4;

template <typename Word> __device__ __forceinline__ Word nonzero_bytes(Word word) {
    constexpr Word ONES = static_cast<Word>(~Word{0}) / 255, LOW = ONES * 127;
    return (((word & LOW) + LOW) | word) >> 7 & ONES;
}

template <typename Word>
__global__ __launch_bounds__(THREADS) void dilate_kernel(const lk_dilate_args args) {
    constexpr int BYTES = sizeof(Word), TOP = 8 * (BYTES - 1);
    const int slabs = args.shape.side[0], line = args.shape.side[2] / BYTES;
    const int slab = args.shape.side[1] * line;
    const int at = min(thread_number(), slab - 1), lane = lane_index();
    const int above = at >= line ? -line : 0, below = at + line < slab ? line : 0;
    const bool has_left = at % line > 0, has_right = at % line < line - 1;

    const auto dilated_slab = [&](int x) {
        const Word *here =
            reinterpret_cast<const Word *>(args.mask) + min(max(x, 0), slabs - 1) * slab + at;
        const auto beside = [&](int byte) -> unsigned {
            const uint8_t *middle = reinterpret_cast<const uint8_t *>(here) + byte;
            return __ldg(middle + above * BYTES) | __ldg(middle) | __ldg(middle + below * BYTES);
        };
        const Word word = here[above] | here[0] | here[below];
        unsigned left = __shfl_up_sync(ALL_LANES, static_cast<unsigned>(word >> TOP), 1);
        unsigned right = __shfl_down_sync(ALL_LANES, static_cast<unsigned>(word) & 255, 1);
        left = !has_left ? 0 : lane == 0 ? beside(-1) : left;
        right = !has_right ? 0 : lane == WARP - 1 ? beside(BYTES) : right;
        return static_cast<Word>(word | word << 8 | word >> 8 | left | Word(right) << TOP);
    };

    const int first = static_cast<int>(blockIdx.y) * SLABS;
    Word before = dilated_slab(first - 1), current = dilated_slab(first);
#pragma unroll 4
    for (int x = first; x < min(first + SLABS, slabs); x++) {
        const Word after = dilated_slab(x + 1);
        if (at == thread_number()) { /* the others are here for the shuffles */
            reinterpret_cast<Word *>(args.out)[x * slab + at] =
                nonzero_bytes<Word>(before | current | after);
        }
        before = current;
        current = after;
    }
}

} // namespace

lk_status lk_voxel_dilate_cuda(const lk_dilate_args *args, lk_target target) {
    const int *side = args->shape.side;
    const uintptr_t misfit =
        side[2] | reinterpret_cast<uintptr_t>(args->mask) | reinterpret_cast<uintptr_t>(args->out);
    const int bytes = misfit % 16 == 0 ? 16 : misfit % 4 == 0 ? 4 : 1;
    const auto kernel = bytes == 16  ? dilate_kernel<unsigned __int128>
                        : bytes == 4 ? dilate_kernel<uint32_t>
                                     : dilate_kernel<uint8_t>;
    const int blocks = lk_ceil_div(side[1] * (side[2] / bytes), THREADS);
    return launch(kernel, {blocks, THREADS, 0, lk_ceil_div(side[0], SLABS)}, target, *args);
}
