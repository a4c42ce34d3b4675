/* A tile of output pixels in shared memory, with all that blend.cu reads for it. */
#ifndef LK_UPSCALER_BLEND_TILE_CUH
#define LK_UPSCALER_BLEND_TILE_CUH

#include "upscaler/mma.cuh"
#include "upscaler/packed_plane.cuh"
#include "upscaler/warped.cuh"

namespace lk::blending {

constexpr int SIDE = LK_TILE_SIDE, BORDERED = SIDE + 2, WARPS = GROUP_WARPS, THREADS = GROUP;

struct perceptron {
    dense<LK_FILTER_INPUTS, LK_FILTER_FIRST> first;
    dense<LK_FILTER_FIRST, LK_FILTER_SECOND> second;
    dense<LK_FILTER_SECOND, LK_FILTER_PADDED> last;
};

/* What the pixels of one column, or of one row, have in common. */
struct alignas(16) line {
    int own, side; /* the own sample's slot, and the step to the next on the pixel's side */
    int far, near; /* the steps to the past of the pixels on either side */
};

/* Through which a warp's pixels pass vectors to the tensor cores, and back. */
using exchange = uint4[LK_FILTER_OUTPUTS / 8][WARP];

/* Samples are in slots, row by row, with a border of one that repeats the frame's edge. */
struct workbench {
    perceptron layers;
    uint4 inputs[2][LK_TILE_SAMPLES]; /* the first 16 of the perceptron's */
    uint4 taps[LK_TILE_SAMPLES];      /* the colour, the residual, and the latter's squashed luma */
    uint32_t lumas[LK_TILE_SAMPLES];  /* the colour's less 0.5, and that one again */
    uint32_t sharpness[LK_TILE_SAMPLES];    /* of each axis */
    uint32_t alpha_ranges[LK_TILE_SAMPLES]; /* the greatest, and minus the least */
    uint2 past[BORDERED][BORDERED];
    line lines[2][SIDE];
    /* The perceptron's last eight inputs, in pairs. A pixel takes the lesser of its column's and
       its row's. The first pair is neither's, and the last input is a 1, for the bias. */
    uint4 places[2][SIDE];
    union {
        uint2 terms[LK_TILE_SAMPLES]; /* for sum_up_taps: the residual's chroma, and ±alpha */
        exchange exchanges[WARPS];
    };
};

/* A tile's pixels, and the samples in its slots. */
struct tile {
    int first[2], size[2], first_sample[2], samples[2];
};

__device__ __forceinline__ tile tile_at(const lk_upscale_args &args, const lk_clock &clock,
                                        int column, int row) {
    tile at;
#pragma unroll
    for (int axis = 0; axis < 2; axis++) {
        const int first = (axis ? row : column) * args.tile_size[axis];
        const int size = lk_min(args.tile_size[axis], args.output_size[axis] - first);
        at.first[axis] = first;
        at.size[axis] = size;
        at.first_sample[axis] = lk_nearest_sample(&args, clock.jitter[axis], first, axis).pixel - 1;
        const int last_sample =
            lk_nearest_sample(&args, clock.jitter[axis], first + size - 1, axis).pixel + 1;
        at.samples[axis] = last_sample - at.first_sample[axis] + 1;
    }
    return at;
}

/* This lane's. Lines beyond the frame repeat its last. */
template <int AXIS>
__device__ __forceinline__ void describe_line(const lk_upscale_args &args, const lk_clock &clock,
                                              const tile &at, workbench &to) {
    const int lane = lane_index(), output = at.first[AXIS] + lk_min(lane, at.size[AXIS] - 1);
    const lk_nearest own = lk_nearest_sample(&args, clock.jitter[AXIS], output, AXIS);
    const int stride = AXIS ? at.samples[0] : 1, past_stride = AXIS ? BORDERED : 1;
    const int back = output > 0 ? -past_stride : 0,
              on = output < args.output_size[AXIS] - 1 ? past_stride : 0;
    to.lines[AXIS][lane] = {(own.pixel - at.first_sample[AXIS]) * stride, own.side * stride,
                            own.side > 0 ? back : on, own.side > 0 ? on : back};
    const uint32_t none = lk_pack_halves(INFINITY, INFINITY);
    const uint32_t place =
        lk_pack_halves(lk_distance_feature(own.distance), 0.5f * static_cast<float>(own.side));
    to.places[AXIS][lane] = {
        none, AXIS ? none : place, AXIS ? place : none,
        lk_pack_halves(lk_closeness_feature(own.distance, args.scale[AXIS]), 1.0f)};
}

/* A pixel beside the tile. Each warp takes one side. */
struct neighbour {
    uint2 color, *slot;
};

template <int AXIS>
__device__ __forceinline__ neighbour read_neighbour(const lk_upscale_args &args, const tile &at,
                                                    bool after, workbench &to) {
    const int lane = lane_index(), place = after ? at.size[AXIS] : -1,
              beside = at.first[AXIS] + place;
    if (lane >= at.size[1 - AXIS] || beside < 0 || beside >= args.output_size[AXIS]) {
        return {};
    }
    const int index = seam_index(args, AXIS, beside, at.first[1 - AXIS] + lane);
    return {read_color(args.buffers.gpu.seams[AXIS], index),
            AXIS ? &to.past[place + 1][lane + 1] : &to.past[lane + 1][place + 1]};
}

template <bool PACKED>
__device__ __forceinline__ void read_past(const lk_upscale_args &args, const tile &at, int warp,
                                          workbench &to) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < SIDE / WARPS; i++) {
        const int row = warp + i * WARPS;
        const int pixel = (at.first[1] + row) * args.output_size[0] + at.first[0] + lane;
        if (lane < at.size[0] && row < at.size[1]) {
            uint2 *slot = &to.past[row + 1][lane + 1];
            if constexpr (PACKED) {
                start_copy(slot, &reinterpret_cast<const uint2 *>(args.output)[pixel]);
            } else {
                const uint16_t *from = &args.output[pixel * args.output_channels];
                const uint32_t alpha = args.output_channels == 4 ? from[3] : 0;
                *slot = {from[0] | uint32_t{from[1]} << 16, from[2] | alpha << 16};
            }
        }
    }
}

/* A sample as it lies in memory. */
struct stored_sample {
    uint32_t words[8]; /* the guides, the state and the residual */
    lk_texel color, motion;
};

template <bool PACKED>
__device__ __forceinline__ stored_sample read_sample(const lk_upscale_args &args, int x, int y) {
    const int pixel = y * args.size[0] + x;
    const lk_texel color = lk_color_at(&args, x, y, PACKED),
                   motion = lk_read_texel(&args.motion, x, y, 2, PACKED);
    const uint4 guides = *reinterpret_cast<const uint4 *>(lk_guides_of(&args, x, y));
    const uint2 state = *reinterpret_cast<const uint2 *>(&args.buffers.state[pixel]);
    const uint2 residual = read_color(args.buffers.gpu.residuals, pixel);
    return {{guides.x, guides.y, guides.z, guides.w, state.x, state.y, residual.x, residual.y},
            color,
            motion};
}

template <bool LDR>
__device__ __forceinline__ void fill_slot(const lk_upscale_args &args, const stored_sample &stored,
                                          float exposure, int slot, workbench &to) {
    const uint32_t *words = stored.words;
    const lk_texel sample = lk_sample_of(stored.color, exposure, LDR),
                   motion = lk_own_motion(&args, stored.motion);
    const rgba color = rgba::of(sample), residual = {as_half2(words[6]), as_half2(words[7])};
    const float across = lk_softening(motion.v[0]), down = lk_softening(motion.v[1]);
    const half2 lumas = __floats2half2_rn(lk_luma(sample.v, LDR) - 0.5f,
                                          lk_squash(lk_luma(residual.floats().v, LDR)));
    const float alpha = sample.v[3];
    to.inputs[0][slot] = {words[0], words[1], words[2], words[3]};
    to.inputs[1][slot] = {
        words[4], words[5],
        lk_pack_halves(across + down - 1.0f, lk_speed_feature(motion.v[0], motion.v[1])), 0};
    to.taps[slot] = {as_bits(color.rg), as_bits(color.ba), words[6],
                     as_bits(__halves2half2(__low2half(residual.ba), __high2half(lumas)))};
    to.lumas[slot] = as_bits(lumas);
    to.sharpness[slot] = lk_pack_halves(-0.125f * across, -0.125f * down);
    to.terms[slot] = {as_bits(residual.chroma()), lk_pack_halves(alpha, -alpha)};
}

/* Fills BATCH slots of this thread's, with all their reads in flight at once. A branch around one
   would draw its reads in after the others', so slots that the tile lacks repeat its last. */
template <bool PACKED, bool LDR, int BATCH>
__device__ __forceinline__ void read_samples(const lk_upscale_args &args, const tile &at,
                                             float exposure, int first, workbench &to) {
    const float inverse = lk_inverse(static_cast<float>(at.samples[0]));
    stored_sample batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        const int slot = lk_min(first + i * THREADS, at.samples[0] * at.samples[1] - 1);
        const int row = lk_round(lk_fma(static_cast<float>(slot) + 0.5f, inverse, -0.5f));
        const int x = at.first_sample[0] + slot - row * at.samples[0], y = at.first_sample[1] + row;
        batch[i] = read_sample<PACKED>(args, lk_clamp_index(x, args.size[0]),
                                       lk_clamp_index(y, args.size[1]));
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        fill_slot<LDR>(args, batch[i], exposure, first + i * THREADS, to);
    }
}

/* What depends on all nine of a sample's taps, but not on their order. */
template <bool LDR>
__device__ __forceinline__ void sum_up_taps(const lk_upscale_args &args, const tile &at,
                                            workbench &shared) {
    const int pitch = at.samples[0], end = pitch * (at.samples[1] - 1) - 1;
#pragma unroll 1
    for (int slot = pitch + 1 + static_cast<int>(threadIdx.x); slot < end; slot += THREADS) {
        const uint2 own = shared.terms[slot];
        half2 chroma = as_half2(own.x), range = as_half2(own.y);
#pragma unroll
        for (int i = 0; i < LK_TAPS; i++) {
            if (i != LK_OWN_TAP) {
                const uint2 terms = shared.terms[slot + (i / 3 - 1) * pitch + i % 3 - 1];
                chroma = __hadd2_rn(chroma, as_half2(terms.x));
                range = __hmax2(range, as_half2(terms.y));
            }
        }
        const float feature = lk_chroma_feature(__low2float(chroma), __high2float(chroma), LDR);
        shared.inputs[1][slot].w = lk_pack_halves(feature, lk_ratio_feature(&args));
        shared.alpha_ranges[slot] = as_bits(range);
    }
}

/* By the whole block. It also waits for any copies that were started before. */
template <bool PACKED, bool LDR>
__device__ __forceinline__ void read_tile(const lk_upscale_args &args, const lk_clock &clock,
                                          const tile &at, int warp, workbench &to) {
    read_past<PACKED>(args, at, warp, to);
    const neighbour beside = warp < 2 ? read_neighbour<0>(args, at, warp % 2, to)
                                      : read_neighbour<1>(args, at, warp % 2, to);
    constexpr int BATCH = LK_TILE_SAMPLES / THREADS;
    const int first = static_cast<int>(threadIdx.x), last = first + BATCH * THREADS;
    read_samples<PACKED, LDR, BATCH>(args, at, clock.exposure, first, to);
    if (last < at.samples[0] * at.samples[1]) {
        read_samples<PACKED, LDR, 1>(args, at, clock.exposure, last, to);
    }
    if (beside.slot) {
        *beside.slot = beside.color;
    }
    finish_copies();
    publish_stores();
    __syncthreads();
    sum_up_taps<LDR>(args, at, to);
    if (warp == 2) { /* the last two have the fewest taps to sum */
        describe_line<0>(args, clock, at, to);
    } else if (warp == 3) {
        describe_line<1>(args, clock, at, to);
    }
    __syncthreads();
}

/* Asks L2 for what read_tile will want, but for the borders. */
template <bool PACKED>
__device__ __forceinline__ void prefetch_tile(const lk_upscale_args &args, int column, int row) {
    const int thread = static_cast<int>(threadIdx.x);
    const int left = column * SIDE + thread % 4 * 8 + thread / 4 % 2 * 4,
              top = row * args.tile_size[1] + thread / 4;
    if (left >= args.output_size[0] || top >= args.output_size[1]) {
        return;
    }
    const int x = static_cast<int>(static_cast<float>(left) * args.inverse_scale[0]);
    const int y = static_cast<int>(static_cast<float>(top) * args.inverse_scale[1]),
              pixel = y * args.size[0] + x;
    prefetch_far(&args.output[(top * args.output_size[0] + left) * args.output_channels]);
    prefetch_far(lk_guides_of(&args, x, y));
    prefetch_far(&args.buffers.state[pixel]);
    prefetch_far(&args.buffers.gpu.residuals.red_green[pixel]);
    prefetch_far(&args.buffers.gpu.residuals.blue[pixel]);
    if constexpr (PACKED) {
        prefetch_far(packed_plane<uint64_t>(args.color).at(x, y));
        prefetch_far(packed_plane<uint32_t>(args.motion).at(x, y));
    }
}

} // namespace lk::blending

#endif
