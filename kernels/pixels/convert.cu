/* Conversion between formats on the GPU, bound by memory: each byte moves once.

   A block owns a span of one row. A thread moves groups of pixels that fill 16 bytes on the wider
   side, and starts all its loads before it converts any. Spans that are not aligned to such groups
   go pixel by pixel, as does the end of a row.

   Contraction is off: a product must be rounded before it is rounded to an integer. */
#include <type_traits>

#include "core/direct_launch.cuh"
#include "pixels/math.h"

namespace {

constexpr int THREADS = 256, GROUPS = 2; /* a thread's; measured on an H100 */

/* Consecutive pixels, or one, as they lie in memory. */
template <int BYTES> struct alignas(BYTES) group {
    using unit =
        std::conditional_t<BYTES == 1, uint8_t, std::conditional_t<BYTES == 2, uint16_t, uint32_t>>;
    unit words[BYTES / sizeof(unit)];

    template <int PIXEL> __device__ lk_packed get(int index) const {
        lk_packed pixel = {};
        for (int i = 0; i < lk_ceil_div(PIXEL, 4); i++) {
            pixel.words[i] = words[index * PIXEL / 4 + i] >> index * PIXEL % 4 * 8;
        }
        pixel.words[0] &= 0xffffffffu >> 8 * lk_max(4 - PIXEL, 0);
        return pixel;
    }

    /* Into bytes that are zero. */
    template <int PIXEL> __device__ void put(int index, const lk_packed &pixel) {
        for (int i = 0; i < lk_ceil_div(PIXEL, 4); i++) {
            words[index * PIXEL / 4 + i] |= pixel.words[i] << index * PIXEL % 4 * 8;
        }
    }
};

template <int BYTES> __device__ group<BYTES> load_anywhere(const uint8_t *address) {
    if (lk_is_aligned(address, BYTES)) {
        return *reinterpret_cast<const group<BYTES> *>(address);
    }
    group<BYTES> pixel = {};
    for (int i = 0; i < BYTES; i++) {
        pixel.template put<1>(i, lk_make_packed(address[i], 0));
    }
    return pixel;
}

template <int BYTES> __device__ void store_anywhere(uint8_t *address, const group<BYTES> &pixel) {
    if (lk_is_aligned(address, BYTES)) {
        *reinterpret_cast<group<BYTES> *>(address) = pixel;
        return;
    }
    for (int i = 0; i < BYTES; i++) {
        address[i] = pixel.template get<1>(i).words[0];
    }
}

template <lk_format FROM, lk_format TO> struct conversion {
    static constexpr int IN = lk_format_bytes(FROM), OUT = lk_format_bytes(TO);
    static constexpr int PIXELS = 16 / (IN > OUT ? IN : OUT), SPAN = THREADS * GROUPS * PIXELS;

    template <int COUNT>
    static __device__ group<COUNT * OUT> of(const group<COUNT * IN> &pixels,
                                            const lk_convert_args &args, int64_t x) {
        group<COUNT * OUT> result = {};
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const lk_packed pixel = pixels.template get<IN>(i);
            result.template put<OUT>(i, lk_convert(FROM, TO, pixel, &args, x + i));
        }
        return result;
    }
};

struct job {
    lk_convert_args args;
    unsigned spans; /* in a row */
};

template <typename Conversion>
__global__ __launch_bounds__(THREADS) void convert_kernel(const __grid_constant__ job job) {
    constexpr int IN = Conversion::IN, OUT = Conversion::OUT, PIXELS = Conversion::PIXELS;
    const lk_convert_args &args = job.args;
    const int thread = static_cast<int>(threadIdx.x);
    const int64_t row = args.height == 1 ? 0 : blockIdx.x / job.spans;
    const int64_t first = (blockIdx.x - row * job.spans) * Conversion::SPAN;
    const int count = static_cast<int>(min(args.width - first, int64_t{Conversion::SPAN}));
    const uint8_t *from = args.from.data + row * args.from.pitch + first * IN;
    uint8_t *to = args.to.data + row * args.to.pitch + first * OUT;

    const bool aligned = lk_is_aligned(from, PIXELS * IN) && lk_is_aligned(to, PIXELS * OUT);
    const int groups = aligned ? count / PIXELS : 0;
    group<PIXELS * IN> loaded[GROUPS];
#pragma unroll
    for (int i = 0; i < GROUPS; i++) {
        if (const int at = thread + i * THREADS; at < groups) {
            loaded[i] = reinterpret_cast<const group<PIXELS * IN> *>(from)[at];
        }
    }
#pragma unroll
    for (int i = 0; i < GROUPS; i++) {
        if (const int at = thread + i * THREADS; at < groups) {
            reinterpret_cast<group<PIXELS * OUT> *>(to)[at] =
                Conversion::template of<PIXELS>(loaded[i], args, first + at * PIXELS);
        }
    }
#pragma unroll 1
    for (int x = groups * PIXELS + thread; x < count; x += THREADS) {
        store_anywhere(to + x * OUT, Conversion::template of<1>(load_anywhere<IN>(from + x * IN),
                                                                args, first + x));
    }
}

template <typename Conversion> lk_status start(const lk_convert_args &args, lk_target target) {
    const int spans = static_cast<int>((args.width - 1) / Conversion::SPAN + 1);
    return lk::launch_directly<convert_kernel<Conversion>>({spans * args.height, THREADS}, target,
                                                           job{args, static_cast<unsigned>(spans)});
}

} // namespace

lk_status lk_convert_pixels_cuda(const lk_convert_args *args, lk_target target) {
#define START_IF(FROM, TO)                                                                         \
    if (args->from.format == FROM && args->to.format == TO) {                                      \
        return start<conversion<FROM, TO>>(*args, target);                                         \
    }
    LK_CONVERSIONS(START_IF)
    return cudaErrorInvalidValue;
}
