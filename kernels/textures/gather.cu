/* Sampling, and decoding any region, on the GPU.

   A multiprocessor has one persistent block. A warp takes 16 samples at a time, and runs the
   network once for each of their filter's texels; the weighted sums stay in registers. Shared
   memory holds the weights and taps as float16, and each warp's nodes and then its results. Device
   memory sees each coordinate and result once, and the latents come from the L2 cache. The L1
   cache's data path, which nodes, taps and weights all take, bounds the kernel. */
#include "textures/gather_codes.cuh"

namespace {

using namespace lk;
using namespace lk::textures;

/* Measured on an H100. Other cards have less shared memory, and need more registers. */
constexpr int GROUPS = LK_HAS_WGMMA ? 6 : 3, THREADS = GROUPS * GROUP;

template <typename Reader> union warp_memory {
    Reader reader;
    float4 results[WARP_ROWS * OUTPUTS / 4]; /* laid out as in the output */
};

template <typename Reader> struct shared_memory {
    network net;
    typename Reader::tables tables;
    warp_memory<Reader> warps[1]; /* one for each */
};

/* It overwrites `rows`. */
__device__ __forceinline__ void run_network(output_fragment &outputs, hidden_fragment &rows,
                                            const network &net) {
#pragma unroll
    for (const auto &hidden : net.hidden) {
        hidden_fragment raw;
        multiply<false>(raw, rows, hidden);
        activate(rows, raw);
    }
    multiply<false>(outputs, rows, net.output);
}

/* Steps 5 and 6 of docs/texture-model.md, in place. */
__device__ __forceinline__ void to_values(output_fragment &outputs, const lane_ranges &ranges,
                                          const lk_gather_args &args) {
    zero_nonfinite(outputs);
#pragma unroll
    for (int slot = 0; slot < LANE_CHANNELS; slot++) {
        if (slot + 1 < LANE_CHANNELS || 4 * slot < args.texture.channels) {
            const lk_channel_range range = ranges.slots[slot];
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                float &value = outputs[output_index(slot, lower)];
                value = lk_clamp(fmaf(value, range.scale, range.bias), range.low, range.high);
            }
        }
    }
    const uint32_t curved = args.curves.hdr | args.curves.srgb;
#pragma unroll
    for (int slot = 0; slot < LANE_CHANNELS && curved >> 4 * slot != 0; slot++) {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            float &value = outputs[output_index(slot, lower)];
            value = lk_curved(value, args.curves, 4 * slot + lane_index() % 4);
        }
    }
}

__device__ __forceinline__ void add_term(output_fragment &sums, const output_fragment &values,
                                         float weight) {
    const float weights[] = {of_fragment_row(weight, 0), of_fragment_row(weight, 1)};
#pragma unroll
    for (int i = 0; i < OUTPUTS / 2; i++) {
        sums[i] += weights[i / 2 % 2] * values[i];
    }
}

/* Weights add up to 1 only roughly, and a mask's 1 must stay 1. */
__device__ __forceinline__ void normalize(output_fragment &sums, float weights) {
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        const float total = of_fragment_row(weights, lower), inverse = lk_inverse(total);
#pragma unroll
        for (int slot = 0; slot < LANE_CHANNELS; slot++) {
            float &sum = sums[output_index(slot, lower)];
            sum = sum == total ? 1.0f : sum * inverse;
        }
    }
}

template <lk_dtype Out>
__device__ __forceinline__ void write_as(const lk_gather_args &args, const output_fragment &sums,
                                         int first) {
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
        const int index = first + lane_index() / 4 + 8 * lower;
        const int64_t offset = lk_gathered_offset(&args, index) + lane_index() % 4;
        const int channels = index < args.samples.count ? args.texture.channels : 0;
#pragma unroll
        for (int slot = 0; slot < LANE_CHANNELS; slot++) {
            const float value = lk_clamp_to_sample(Out, sums[output_index(slot, lower)]);
            if (4 * slot + lane_index() % 4 < channels) {
                lk_store_sample(args.out.data, Out, offset + 4 * slot,
                                lk_float_to_sample(Out, value));
            }
        }
    }
}

__device__ __forceinline__ void write_rows(const lk_gather_args &args, const output_fragment &sums,
                                           int first) {
    switch (args.out.dtype) {
    case LK_UINT8:
        return write_as<LK_UINT8>(args, sums, first);
    case LK_UINT16:
        return write_as<LK_UINT16>(args, sums, first);
    case LK_FLOAT16:
        return write_as<LK_FLOAT16>(args, sums, first);
    default:
        return write_as<LK_FLOAT32>(args, sums, first);
    }
}

/* A warp's float32 samples, as whole 16-byte words. */
__device__ __forceinline__ void write_words(float4 *to, float4 *staged, const output_fragment &sums,
                                            int channels) {
    const int lane = lane_index();
    const uint32_t address = shared_address(staged) + 4 * (lane / 4 * channels + lane % 4);
#pragma unroll
    for (int i = 0; i < OUTPUTS / 2; i++) {
        const int slot = i / 2, lower = i % 2;
        store_if<4>(lane % 4 < channels - 4 * slot, address + 4 * (8 * lower * channels + 4 * slot),
                    lk_float_bits(sums[output_index(slot, lower)]));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < WARP_ROWS * OUTPUTS / 4; i += WARP) {
        if (i + lane < WARP_ROWS / 4 * channels) {
            __stcs(&to[i + lane], staged[i + lane]);
        }
    }
    __syncwarp();
}

/* `Plain` is a common case, compiled apart: nearest samples with one level of detail for all. */
template <typename Reader, bool Plain>
__global__ __launch_bounds__(THREADS,
                             1) void gather_kernel(const __grid_constant__ lk_gather_args args) {
    constexpr int BLOCK_ROWS = GROUPS * GROUP_ROWS;
    auto &shared = dynamic_shared<shared_memory<Reader>>();
    lk_samples samples = args.samples;
    samples.filter = Plain ? LK_NEAREST : samples.filter;
    samples.lods = Plain ? nullptr : samples.lods;
    const bool sampled = Plain || samples.uv;
    const bool has_words =
        sampled && args.out.dtype == LK_FLOAT32 && lk_is_aligned(args.out.data, sizeof(float4));
    const int warp = warp_index(), levels = args.texture.chain.levels;
    const int stride = static_cast<int>(gridDim.x) * BLOCK_ROWS;
    warp_memory<Reader> &own = *(shared.warps + warp);
    shared.tables.load(args.texture);
    load_network<THREADS>(shared.net, args.texture, LK_FLOAT32);
    const lane_ranges kept(shared.net); /* only the plain case has registers for them */

    for (int start = static_cast<int>(blockIdx.x) * BLOCK_ROWS; start < samples.count;
         start += stride) {
        const int first = start + warp * WARP_ROWS;
        const int index = lk_min(first + lane_index() % WARP_ROWS, samples.count - 1);
        lk_place place = {};
        if (sampled) {
            place = lk_place_of(&samples, levels, index);
            const int64_t next = lk_min(index + stride, samples.count - 1);
            prefetch(lane_index() < WARP_ROWS || !samples.lods ? &samples.uv[2 * next]
                                                               : &samples.lods[next]);
        }
        output_fragment sums = {};
        float weights = 0.0f;
#pragma unroll 1
        for (int number = 0; number < lk_term_count(samples.filter, levels); number++) {
            const lk_term term =
                sampled ? lk_term_of(&samples, Plain ? args.texture.chain.mips : shared.tables.mips,
                                     levels, place, index, number)
                        : lk_term{lk_region_texel(args.region, index), 1.0f, {}};
            hidden_fragment rows;
            output_fragment values;
            own.reader.template read<Plain>(rows, shared.tables, args.texture, term.texel);
            run_network(values, rows, shared.net);
            to_values(values, Plain ? kept : lane_ranges(shared.net), args);
            if constexpr (Plain) {
                memcpy(sums, values, sizeof sums);
            } else {
                add_term(sums, values, term.weight);
                weights += term.weight;
            }
        }
        if (samples.filter >= LK_BILINEAR) {
            normalize(sums, weights);
        }
        if (has_words && first + WARP_ROWS <= samples.count) {
            const int channels = args.texture.channels;
            write_words(static_cast<float4 *>(args.out.data) + int64_t{first / 4} * channels,
                        own.results, sums, channels);
        } else {
            write_rows(args, sums, first);
        }
    }
}

template <typename Reader> size_t shared_bytes(int threads) {
    return sizeof(shared_memory<Reader>) + (threads / WARP - 1) * sizeof(warp_memory<Reader>);
}

template <typename Reader, bool Plain>
lk_status gather(const lk_gather_args &args, lk_target target) {
    launch_shape shape{};
    LK_TRY((
        resident_shape<gather_kernel<Reader, Plain>>(target.device, shared_bytes<Reader>, &shape)));
    const int block_rows = shape.threads / WARP * WARP_ROWS;
    shape.blocks = lk_min(shape.blocks, lk_ceil_div(args.samples.count, block_rows));
    return launch(gather_kernel<Reader, Plain>, shape, target, args);
}

} // namespace

lk_status lk_gather_cuda(const lk_gather_args *args, lk_target target) {
    if (!args->texture.packed) {
        return gather<value_reader, false>(*args, target);
    }
    const lk_samples &samples = args->samples;
    return samples.uv && samples.filter == LK_NEAREST && !samples.lods
               ? gather<code_reader, true>(*args, target)
               : gather<code_reader, false>(*args, target);
}
