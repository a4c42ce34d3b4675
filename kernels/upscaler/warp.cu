/* The upscaler's warp on the GPU, with the samples' residuals. Instructions bound it, and L1.

   A block owns 32 x 8 samples. A thread fetches all the output pixels of one, as they share its
   motion, and paints them in shared memory. Samples at a silhouette queue up for their second
   fetch, so that few warps make it. Then the block writes its pixels out in whole rows, and
   compares its samples with them. Below a ratio of 2, or on a border between pixels, that needs
   pixels of the samples around the block: it then fetches that ring too.

   Spills are allowed: on an H100, a fifth block on a multiprocessor gains more than they cost. */
#include "upscaler/history.cuh"
#include "upscaler/packed_plane.cuh"

namespace {

using lk::rgba;

constexpr int ROWS = 8, RING = 2, WARPS = 4, THREADS = WARPS * lk::WARP;

/* The samples that a block fetches, along one axis. */
struct span {
    int first, count;
    int reciprocal;                  /* of the count, in units of 2^-16 */
    int starts[lk::WARP + RING + 1]; /* each one's first output pixel */

    __device__ int start_of(int sample) const {
        return starts[sample - first];
    }
};

/* The pixels of all those samples. */
struct canvas {
    uint2 *colors;
    half *weights;
    int left, top, width;

    __device__ int index(int x, int y) const {
        return (y - top) * width + x - left;
    }
};

/* Samples by their number in the spans, row by row. */
struct silhouettes {
    int count;
    uint16_t samples[(lk::WARP + RING) * (ROWS + RING)];
};

/* The first output pixel whose own sample is `sample` or a later one. */
__device__ int first_output(const lk_upscale_args &args, float jitter, int sample, int axis) {
    const int outputs = args.output_size[axis];
    const float place = static_cast<float>(sample) - jitter;
    int output = lk_round(place * args.scale[axis]); /* no more than one off */
    output -= lk_nearest_sample(&args, jitter, output - 1, axis).pixel >= sample;
    output += lk_nearest_sample(&args, jitter, output, axis).pixel < sample;
    return sample == 0                 ? 0
           : sample == args.size[axis] ? outputs
                                       : lk_clamp_index(output, outputs + 1);
}

/* By one warp, for the block's own samples from `first` to `last`. */
__device__ void find_span(const lk_upscale_args &args, float jitter, int first, int last, int axis,
                          span &to) {
    const int low =
        lk_nearest_sample(&args, jitter, lk_taps_around(&args, jitter, first, axis).first, axis)
            .pixel;
    const int high =
        lk_nearest_sample(&args, jitter, lk_taps_around(&args, jitter, last, axis).second, axis)
            .pixel;
    first -= low < first;
    last += high > last;
    const int count = last - first + 1;
    for (int i = lk::lane_index(); i <= count; i += lk::WARP) {
        to.starts[i] = first_output(args, jitter, first + i, axis);
    }
    if (lk::lane_index() == 0) {
        to.first = first;
        to.count = count;
        to.reciprocal = static_cast<int>(65536.0f * lk_inverse(static_cast<float>(count))) + 2;
    }
}

/* Fetches all of a sample's pixels. Those along the `front` motion are mixed with the first. */
template <bool PACKED>
__device__ __forceinline__ void paint(const lk_upscale_args &args, const lk_clock &clock,
                                      const span (&spans)[2], const canvas &to, int2 own,
                                      lk_texel motion, bool front) {
    const int left = spans[0].start_of(own.x), right = spans[0].start_of(own.x + 1);
    const int top = spans[1].start_of(own.y), bottom = spans[1].start_of(own.y + 1);
    const float share = front ? lk_front_share(&args, own.x, own.y) : 0.0f;
    /* Out of nested loops, the compiler would lift work that only the frame's edges need. */
#pragma unroll 1
    for (int x = left, y = top; x < right && y < bottom;) {
        lk::history::quad found = lk::history::fetch<PACKED>(args, clock, x, y, motion, own);
        if (front) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int at =
                    to.index(lk_min(x + i % 2, right - 1), lk_min(y + i / 2, bottom - 1));
                const rgba first = lk::load(to.colors[at]);
                found.colors[i] = first.plus(__float2half2_rn(share), found.colors[i] - first);
                found.weights[i] = lk_lerp(__half2float(to.weights[at]), found.weights[i], share);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (x + i % 2 < right && y + i / 2 < bottom) {
                const int at = to.index(x, y + i / 2) + i % 2;
                to.colors[at] = lk::words_of(found.colors[i]);
                to.weights[at] = __float2half_rn(found.weights[i]);
            }
        }
        x += 2;
        if (x >= right) {
            x = left;
            y += 2;
        }
    }
}

/* Writes a sample less the warped history at its place. */
__device__ __forceinline__ void compare(const lk_upscale_args &args, const canvas &from,
                                        lk_footprint around, int pixel, lk_texel residual) {
#pragma unroll
    for (int corner = 0; corner < 4; corner++) {
        const int at = from.index(lk_corner_x(around, corner), lk_corner_y(around, corner));
        const lk_texel past = lk::load(from.colors[at]).floats();
#pragma unroll
        for (int c = 0; c < 3; c++) {
            residual.v[c] = lk_fma(-lk_corner_weight(around, corner), past.v[c], residual.v[c]);
        }
    }
    lk::write_color(args.buffers.gpu.residuals, pixel, lk::words_of(rgba::of(residual)));
}

/* The pixels from `begin` up to `end`, and those of them that are on seams. */
template <bool PACKED>
__device__ __forceinline__ void write_out(const lk_upscale_args &args, const canvas &from, int warp,
                                          const int (&begin)[2], const int (&end)[2]) {
    const int lane = lk::lane_index(), width = args.output_size[0];
#pragma unroll 1
    for (int x = begin[0] + warp % 2 * lk::WARP + lane; x < end[0]; x += 2 * lk::WARP) {
        constexpr int STEP = WARPS / 2;
        int y = begin[1] + warp / 2, pixel = y * width + x, at = from.index(x, y);
#pragma unroll 4
        for (; y < end[1]; y += STEP, pixel += STEP * width, at += STEP * from.width) {
            lk_write_output(&args, pixel, lk::load(from.colors[at]).bits(), PACKED);
            args.buffers.warped_weight[pixel] = __half_as_ushort(from.weights[at]);
        }
    }
#pragma unroll
    for (int axis = 0; axis < 2; axis++) {
        const int side = args.tile_size[axis];
#pragma unroll 1
        for (int line = (begin[axis] & -side) + warp / 2 * side + warp % 2 * (side - 1);
             line < end[axis]; line += WARPS / 2 * side) {
#pragma unroll 1
            for (int along = begin[1 - axis] + lane; line >= begin[axis] && along < end[1 - axis];
                 along += lk::WARP) {
                lk::write_color(
                    args.buffers.gpu.seams[axis], lk::seam_index(args, axis, line, along),
                    from.colors[axis ? from.index(along, line) : from.index(line, along)]);
            }
        }
    }
}

/* The block's own samples, from `first` to `last` along each axis. */
struct region {
    int2 first, last;
};

/* Asks for the samples' motion and colour, and for the history that they read if nothing moved. */
template <bool PACKED>
__device__ __forceinline__ void prefetch(const lk_upscale_args &args, region own, int warp) {
    const int column = lk_min(own.first.x + lk::lane_index(), own.last.x);
#pragma unroll
    for (int row = 0; row < ROWS; row += WARPS) {
        const int y = lk_min(own.first.y + row + warp, own.last.y);
        lk::prefetch(&args.buffers.candidates[y * args.size[0] + column]);
        if constexpr (PACKED) {
            lk::prefetch(lk::packed_plane<uint32_t>(args.motion).at(column, y));
            lk::prefetch_far(lk::packed_plane<uint64_t>(args.color).at(column, y));
        }
    }
    const auto scaled = [&](int sample, int axis) {
        return static_cast<int>(static_cast<float>(sample) * args.scale[axis]);
    };
    const int thread = static_cast<int>(threadIdx.x), width = args.output_size[0];
    const int x = lk_min(scaled(own.first.x + thread % 16 * 2, 0), width - 1);
    const int bottom = lk_min(scaled(own.first.y + ROWS, 1) + 3, args.output_size[1]);
#pragma unroll 1
    for (int y = scaled(own.first.y, 1) + thread / 16; y < bottom; y += THREADS / 16) {
        lk::prefetch_far(&args.buffers.history[y * width + x]);
        lk::prefetch_far(&args.buffers.weight[y * width + x]);
    }
}

/* Paints all the spans' samples, and then those at a silhouette again. */
template <bool PACKED>
__device__ __forceinline__ void paint_all(const lk_upscale_args &args, const lk_clock &clock,
                                          const span (&spans)[2], const canvas &to,
                                          silhouettes &queue) {
#pragma unroll 1
    for (int pass = 0; pass < 2; pass++) {
        const bool front = pass == 1;
        const int count = front ? queue.count : spans[0].count * spans[1].count;
#pragma unroll 1
        for (int i = static_cast<int>(threadIdx.x); i < count; i += THREADS) {
            const int index = front ? queue.samples[i] : i, row = index * spans[0].reciprocal >> 16;
            const int2 own = {spans[0].first + index - row * spans[0].count, spans[1].first + row};
            const lk_texel nearest = lk_unpack_texel(
                lk_candidate_of(&args, LK_NEAREST, own.y * args.size[0] + own.x), 2);
            const lk_texel motion =
                lk_own_motion(&args, lk_read_texel(&args.motion, own.x, own.y, 2, PACKED));
            if (!front && lk_is_silhouette(motion, nearest)) {
                queue.samples[atomicAdd(&queue.count, 1)] = static_cast<uint16_t>(index);
            }
            paint<PACKED>(args, clock, spans, to, own, front ? nearest : motion, front);
        }
        __syncthreads();
    }
}

template <bool PACKED>
__device__ __forceinline__ void compare_all(const lk_upscale_args &args, const lk_clock &clock,
                                            const canvas &from, region own, int warp) {
    const int x = own.first.x + lk::lane_index();
    if (x > own.last.x) {
        return;
    }
    lk_texel colors[ROWS / WARPS];
#pragma unroll
    for (int i = 0; i < ROWS / WARPS; i++) {
        colors[i] =
            lk_color_at(&args, x, lk_min(own.first.y + i * WARPS + warp, own.last.y), PACKED);
    }
#pragma unroll
    for (lk_texel &color : colors) {
        lk::pin(color.v); /* or each read would sink into its branch below, and wait there alone */
    }
    const lk_taps across = lk_taps_around(&args, clock.jitter[0], x, 0);
#pragma unroll
    for (int i = 0; i < ROWS / WARPS; i++) {
        const int y = own.first.y + i * WARPS + warp;
        if (y <= own.last.y) {
            compare(args, from, {across, lk_taps_around(&args, clock.jitter[1], y, 1)},
                    y * args.size[0] + x, lk_sample_of(colors[i], clock.exposure, args.ldr));
        }
    }
}

template <bool PACKED>
__global__ __launch_bounds__(THREADS,
                             5) void warp_kernel(const __grid_constant__ lk_upscale_args args) {
    __shared__ span spans[2];
    __shared__ silhouettes queue;
    const int warp = lk::warp_index();
    const int2 first = {static_cast<int>(blockIdx.x) * lk::WARP,
                        static_cast<int>(blockIdx.y) * ROWS};
    const int2 last = {lk_min(first.x + lk::WARP, args.size[0]) - 1,
                       lk_min(first.y + ROWS, args.size[1]) - 1};
    const lk_clock clock = *args.buffers.clock;
    prefetch<PACKED>(args, {first, last}, warp);
    if (warp < 2) {
        find_span(args, warp ? clock.jitter[1] : clock.jitter[0], warp ? first.y : first.x,
                  warp ? last.y : last.x, warp, spans[warp]);
    }
    if (threadIdx.x == 0) {
        queue.count = 0;
    }
    __syncthreads();

    canvas pixels;
    pixels.left = spans[0].starts[0];
    pixels.top = spans[1].starts[0];
    pixels.width = spans[0].starts[spans[0].count] - pixels.left;
    pixels.colors = &lk::dynamic_shared<uint2>();
    pixels.weights = reinterpret_cast<half *>(
        &pixels.colors[pixels.index(pixels.left, spans[1].starts[spans[1].count])]);
    paint_all<PACKED>(args, clock, spans, pixels, queue);
    write_out<PACKED>(args, pixels, warp, {spans[0].start_of(first.x), spans[1].start_of(first.y)},
                      {spans[0].start_of(last.x + 1), spans[1].start_of(last.y + 1)});
    compare_all<PACKED>(args, clock, pixels, {first, last}, warp);
}

/* The most output pixels that so many samples and their ring own, along an axis. A sample at the
   frame's edge may own another's worth. */
int most_outputs(const lk_upscale_args &args, int samples, int axis) {
    const float owned = static_cast<float>(samples + RING + 1) * args.scale[axis];
    return lk_min(static_cast<int>(owned) + 2, args.output_size[axis]);
}

template <bool PACKED> lk_status start(const lk_upscale_args &args, lk_target target) {
    const size_t pixels =
        static_cast<size_t>(most_outputs(args, lk::WARP, 0)) * most_outputs(args, ROWS, 1);
    const lk::launch_shape shape = {lk_ceil_div(args.size[0], lk::WARP), THREADS,
                                    pixels * (sizeof(uint2) + sizeof(half)),
                                    lk_ceil_div(args.size[1], ROWS)};
    return lk::launch(warp_kernel<PACKED>, shape, target, args);
}

} // namespace

lk_status lk_upscaler_warp_cuda(const lk_upscale_args *args, lk_target target) {
    return args->packed ? start<true>(*args, target) : start<false>(*args, target);
}
