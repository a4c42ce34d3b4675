/* The upscaler's last stage on the GPU.

   A block of four warps owns a tile of output pixels. It first brings the tile's warped history and
   samples into shared memory, and works out once what all of a sample's pixels share. Then each
   warp takes rows, with a lane for each pixel. The perceptron multiplies a row as two fragments,
   and hands each lane its outputs through shared memory. Filters are summed in float16, but only as
   differences from the past or from the own sample.

   Shared memory's bandwidth bounds it, so few of the perceptron's inputs pass through there. In the
   order that packing.py lists, they are:

       16  the sample's, which the tensor cores read where they lie
       16  the outer taps', which each lane makes for its share of the fragments
        8  those of the past's neighbours and the own tap, which the pixel's lane writes
        8  the past's, the column's and the row's, again by shares */
#include "upscaler/blend_tile.cuh"

namespace {

using namespace lk::blending;
using lk::as_bits, lk::as_half2, lk::rgba;

constexpr int FRAGMENTS = 2, SHARED_PIXELS = 2 * FRAGMENTS; /* of which a lane holds some inputs */

/* The first layer's bias is among its weights. */
struct biases {
    lk::biases<LK_FILTER_SECOND / 4> second;
    lk::biases<LK_FILTER_OUTPUTS / 4> last;
};

__device__ __forceinline__ half2 both(float value) {
    return __float2half2_rn(value);
}

/* lk_squash of `gain` times each half. */
__device__ __forceinline__ uint32_t squash(half2 pair, float gain = 1.0f) {
    const half2 size = __hfma2(__habs2(pair), both(0.25f / gain), both(0.005f / (gain * gain)));
    return as_bits(__hmul2_rn(pair, h2rsqrt(size)));
}

/* r + 2g + b of each. */
__device__ __forceinline__ half2 luma_sums(const rgba &first, const rgba &second) {
    const half2 reds = __lows2half2(first.rg, second.rg),
                greens = __highs2half2(first.rg, second.rg);
    return __hadd2_rn(__hfma2(greens, both(2.0f), reds), __lows2half2(first.ba, second.ba));
}

/* Lane 4g + t holds two inputs of each eight, for the pixels g, g + 8, g + 16 and g + 24. This is
   what stays the same about them from row to row. Of the outer taps it takes t and t + 5, so that a
   read covers two rows of slots, whose banks differ. */
struct share {
    /* Addresses in shared memory, for the first row of slots. */
    uint32_t samples[FRAGMENTS], lumas[2][SHARED_PIXELS];
    int tap_rows[2];
    half2 places[SHARED_PIXELS];

    __device__ __forceinline__ explicit share(const workbench &shared) {
        const int lane = lk::lane_index();
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f++) {
            samples[f] = lk::shared_address(
                &shared.inputs[lane / 16][shared.lines[0][16 * f + lane % 16].own]);
        }
#pragma unroll
        for (int p = 0; p < SHARED_PIXELS; p++) {
            const line column = shared.lines[0][8 * p + lane / 4];
            places[p] = share_of(shared.places[0][8 * p + lane / 4]);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int tap = lane % 4 + 5 * i;
                tap_rows[i] = tap / 3 - 1;
                lumas[i][p] =
                    lk::shared_address(&shared.lumas[column.own + (tap % 3 - 1) * column.side]);
            }
        }
        lk::pin(samples);
        lk::pin(lumas[0]);
        lk::pin(lumas[1]);
    }

    __device__ __forceinline__ static half2 share_of(const uint4 &inputs) {
        return as_half2(reinterpret_cast<const uint32_t *>(&inputs)[lk::lane_index() % 4]);
    }
};

/* What a lane keeps of its pixel while the perceptron runs. */
struct pixel {
    int slot;
    uint4 own_tap;
    rgba past, bends[2]; /* the past's second differences */
    float weight;
};

/* The pixel's own eight inputs. `sides` lead from its past at `centre` to those beside it. */
template <bool LDR>
__device__ __forceinline__ uint4 own_inputs(const uint2 *centre, const int (&sides)[4], pixel &at) {
    constexpr float GAIN = LDR ? 1.0f : LK_HISTORY_GAIN;
    uint32_t slopes[2];
#pragma unroll
    for (int axis = 0; axis < 2; axis++) {
        const rgba far = lk::load(centre[sides[2 * axis]]) - at.past,
                   near = lk::load(centre[sides[2 * axis + 1]]) - at.past;
        slopes[axis] = squash(luma_sums(far, near), 0.25f * GAIN);
        at.bends[axis] = far + near;
    }
    const rgba own = rgba{as_half2(at.own_tap.x), as_half2(at.own_tap.y)} - at.past;
    const half contrast = __low2half(as_half2(squash(luma_sums(own, own), 0.25f * GAIN)));
    return {slopes[0], slopes[1], squash(own.chroma(), GAIN),
            as_bits(__halves2half2(contrast, __high2half(as_half2(at.own_tap.w))))};
}

using input_fragments = uint32_t[FRAGMENTS][LK_FILTER_INPUTS / 4];

/* `of_past` is this lane's pixel's luma less 0.5, and the feature of its weight. */
__device__ __forceinline__ void gather_inputs(const share &mine, const line &row, half2 of_row,
                                              uint32_t of_past, uint4 own, exchange &pixels,
                                              input_fragments &inputs) {
    const int lane = lk::lane_index(), t = lane % 4;
    const int rows[2] = {row.own + mine.tap_rows[0] * row.side,
                         row.own + mine.tap_rows[1] * row.side};
    uint32_t owns[SHARED_PIXELS];
    pixels[0][lane] = own;
    __syncwarp();
    lk::load_fragment(owns, lk::shared_address(&pixels[0][lane]));
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
        lk::load_fragment(inputs[f], mine.samples[f] + 16 * row.own);
    }
#pragma unroll
    for (int p = 0; p < SHARED_PIXELS; p++) {
        const half2 past = as_half2(__shfl_sync(lk::ALL_LANES, of_past, 8 * p + lane / 4));
        const half2 first = as_half2(lk::load_word(mine.lumas[0][p] + 4 * rows[0])),
                    second = as_half2(lk::load_word(mine.lumas[1][p] + 4 * rows[1]));
        uint32_t *to = &inputs[p / 2][4 + p % 2];
        to[0] = squash(__hsub2_rn(__lows2half2(first, second), __low2half2(past)));
        to[2] = as_bits(__highs2half2(first, second));
        to[4] = owns[p];
        to[6] = as_bits(t == 0 ? past : __hmin2(mine.places[p], of_row));
    }
}

/* Leaves each pixel's outputs in `pixels`. One fragment multiplies while the other is rectified. */
__device__ __forceinline__ void run(const perceptron &layers, const biases &bias,
                                    input_fragments &inputs, exchange &pixels) {
    uint32_t first[FRAGMENTS][LK_FILTER_FIRST / 4], second[FRAGMENTS][LK_FILTER_SECOND / 4];
    uint32_t outputs[FRAGMENTS][LK_FILTER_OUTPUTS / 4];
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
        layers.first.start(first[f], inputs[f]);
    }
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
        lk::finish_products<FRAGMENTS - 1>(first[f]);
#pragma unroll
        for (uint32_t &pair : first[f]) {
            pair = as_bits(__hmax2(as_half2(pair), as_half2(0)));
        }
        layers.second.start(second[f], first[f]);
    }
#pragma unroll
    for (int f = 0; f < FRAGMENTS; f++) {
        lk::finish_products<FRAGMENTS - 1>(second[f]);
        bias.second.add_to<true>(second[f]);
        layers.last.start(outputs[f], second[f]);
    }
    lk::finish_products(outputs[0], outputs[1]);
    bias.last.add_to<false>(outputs[0]);
    bias.last.add_to<false>(outputs[1]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < LK_FILTER_OUTPUTS / 8; i++) {
        lk::store_vectors(pixels[i], {outputs[0][2 * i], outputs[0][2 * i + 1], outputs[1][2 * i],
                                      outputs[1][2 * i + 1]});
    }
    __syncwarp();
}

struct blended {
    rgba history, output;
    float weight;
};

template <bool LDR>
__device__ __forceinline__ blended blend(const workbench &shared, const line &column,
                                         const line &row, const pixel &at, const exchange &outputs,
                                         float inverse_exposure) {
    half2 pairs[LK_FILTER_OUTPUTS / 2];
#pragma unroll
    for (int i = 0; i < LK_FILTER_OUTPUTS / 8; i++) {
        const uint4 words = outputs[i][lk::lane_index()];
        pairs[4 * i] = as_half2(words.x), pairs[4 * i + 1] = as_half2(words.y);
        pairs[4 * i + 2] = as_half2(words.z), pairs[4 * i + 3] = as_half2(words.w);
    }
    const auto z = [&](int i) {
        return i % 2 ? __high2half2(pairs[i / 2]) : __low2half2(pairs[i / 2]);
    };
    const int slot = at.slot;
    const uint4 centre = at.own_tap;
    const rgba own = {as_half2(centre.x), as_half2(centre.y)};
    rgba detail = {}, change = {};
#pragma unroll
    for (int i = 0; i < LK_TAPS; i++) {
        const int step = (i / 3 - 1) * row.side + (i % 3 - 1) * column.side;
        const uint4 tap = i == LK_OWN_TAP ? centre : lk::load_vector(&shared.taps[slot + step]);
        if (i != LK_OWN_TAP) {
            detail =
                detail.plus(z(LK_TO_SPATIAL + i), rgba{as_half2(tap.x), as_half2(tap.y)} - own);
        }
        change = change.plus(z(LK_TO_RESIDUAL + i), {as_half2(tap.z), as_half2(tap.w)});
    }
    const lk_texel logits = rgba{pairs[LK_TO_GATE / 2], pairs[LK_TO_GATE / 2 + 1]}.floats();
    const lk_shares shares = lk_shares_of(logits.v, at.weight);
    const half2 strengths = __hmul2_rn(pairs[LK_TO_SHARPEN / 2], as_half2(shared.sharpness[slot]));
    const rgba correction = rgba{}
                                .plus(__low2half2(strengths), at.bends[0])
                                .plus(__high2half2(strengths), at.bends[1])
                                .plus(both(shares.gate), change);

    const lk_texel past = at.past.floats(), sample = own.floats(), details = detail.floats(),
                   corrections = correction.floats();
    lk_texel history, output;
#pragma unroll
    for (int c = 0; c < 3; c++) {
        lk_mix_color(past.v[c] + corrections.v[c], lk_fma(0.25f, details.v[c], sample.v[c]),
                     sample.v[c], shares, inverse_exposure, LDR, &history.v[c], &output.v[c]);
    }
    const half2 range = as_half2(shared.alpha_ranges[slot]);
    const float alpha =
        lk_mix_alpha(past.v[3], lk_fma(0.25f, details.v[3], sample.v[3]), sample.v[3], shares);
    history.v[3] = output.v[3] = lk_clamp(alpha, -__high2float(range), __low2float(range));
    return {rgba::of(history), rgba::of(output), shares.new_weight};
}

/* This lane's pixel in a row of the tile, or the nearest that the frame has. */
__device__ __forceinline__ int pixel_in(const lk_upscale_args &args, const tile &at, int row) {
    const int y = at.first[1] + lk_min(row, at.size[1] - 1);
    return y * args.output_size[0] + at.first[0] + lk_min(lk::lane_index(), at.size[0] - 1);
}

/* `weight` is the past's in this warp's first row. */
template <bool PACKED, bool LDR>
__device__ __forceinline__ void blend_rows(const lk_upscale_args &args, const tile &at, int warp,
                                           float exposure, uint16_t weight, workbench &shared) {
    const int lane = lk::lane_index(), x = lk_min(lane, at.size[0] - 1);
    const biases bias = {decltype(bias.second)(shared.layers.second),
                         decltype(bias.last)(shared.layers.last)};
    const line column = shared.lines[0][lane];
    const share mine(shared);
    const float inverse_exposure = lk_inverse(exposure);
    const int stride = WARPS * args.output_size[0];
    int output = pixel_in(args, at, warp);

    /* All warps take the same number of rows, as they multiply together. */
#pragma unroll 1
    for (int index = warp; index - warp < at.size[1]; index += WARPS, output += stride) {
        const int y = lk_min(index, at.size[1] - 1);
        const line row = shared.lines[1][y];
        const uint2 *centre = &shared.past[y + 1][x + 1];
        pixel own;
        own.slot = row.own + column.own;
        own.own_tap = lk::load_vector(&shared.taps[own.slot]);
        own.past = lk::load(*centre);
        own.weight = lk_half_to_float(weight);
        if (index + WARPS < at.size[1]) {
            weight = args.buffers.warped_weight[output + stride];
        }
        const uint32_t of_past =
            lk_pack_halves(lk_luma(own.past.floats().v, LDR) - 0.5f, lk_weight_feature(own.weight));
        input_fragments inputs;
        gather_inputs(mine, row, share::share_of(shared.places[1][y]), of_past,
                      own_inputs<LDR>(centre, {column.far, column.near, row.far, row.near}, own),
                      shared.exchanges[warp], inputs);
        run(shared.layers, bias, inputs, shared.exchanges[warp]);
        const blended result =
            blend<LDR>(shared, column, row, own, shared.exchanges[warp], inverse_exposure);
        if (lane == x && index == y) {
            args.buffers.history[output] = result.history.bits();
            args.buffers.weight[output] = lk_float_to_half(result.weight);
            lk_write_output(&args, output, result.output.bits(), PACKED);
        }
    }
}

template <bool PACKED, bool LDR>
__global__ __launch_bounds__(THREADS,
                             4) void blend_kernel(const __grid_constant__ lk_upscale_args args) {
    constexpr unsigned AHEAD = 256; /* tiles: half of what an H100 holds at once */
    workbench &shared = lk::dynamic_shared<workbench>();
    const int warp = lk::warp_index(), column = static_cast<int>(blockIdx.x),
              row = static_cast<int>(blockIdx.y);
    lk::start_copying(shared.layers, args.layers);
    const lk_clock clock = *args.buffers.clock;
    const tile at = tile_at(args, clock, column, row);
    const uint16_t weight = args.buffers.warped_weight[pixel_in(args, at, warp)];
    read_tile<PACKED, LDR>(args, clock, at, warp, shared);
    prefetch_tile<PACKED>(args, column, row + 2 + static_cast<int>(AHEAD / gridDim.x));
    blend_rows<PACKED, LDR>(args, at, warp, clock.exposure, weight, shared);
}

template <bool PACKED, bool LDR> lk_status start(const lk_upscale_args &args, lk_target target) {
    const auto bytes = [](int) { return sizeof(workbench); };
    lk::launch_shape shape;
    LK_TRY((lk::resident_shape<blend_kernel<PACKED, LDR>>(target.device, bytes, &shape)));
    shape.blocks = lk_ceil_div(args.output_size[0], args.tile_size[0]);
    shape.layers = lk_ceil_div(args.output_size[1], args.tile_size[1]);
    return lk::launch(blend_kernel<PACKED, LDR>, shape, target, args);
}

} // namespace

lk_status lk_upscaler_blend_cuda(const lk_upscale_args *args, lk_target target) {
    if (args->packed) {
        return args->ldr ? start<true, true>(*args, target) : start<true, false>(*args, target);
    }
    return args->ldr ? start<false, true>(*args, target) : start<false, false>(*args, target);
}
