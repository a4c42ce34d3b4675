/* Sampling, and decoding any region, on the GPU.

   Blocks are persistent. A warp takes 16 samples at a time, and runs the network once for each of
   their filter's texels; the weighted sums stay in registers. Shared memory holds the weights and
   taps as float16. Device memory sees each coordinate and result once, and the latents come from
   the L2 cache. The instructions that fetch and interpolate nodes bound the kernel. */
#include "textures/gather.cuh"

namespace {

using namespace lk;
using namespace lk::textures;

constexpr int WARPS = 2 * GROUP_WARPS, THREADS = WARPS * WARP, BLOCK_ROWS = WARPS * WARP_ROWS;
/* Measured on an H100. Without wgmma, three blocks would spill. */
constexpr int RESIDENT_BLOCKS = LK_HAS_WGMMA ? 3 : 2, LOAD_BATCH = 4;

struct shared_memory {
    network net;
    gather_tables tables;
    warp_stencils stencils[WARPS];
    warp_rows staged[WARPS];
};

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

__device__ __forceinline__ void add_term(output_fragment &sums, const output_fragment &outputs,
                                         float weight, const network &net,
                                         const lk_gather_args &args) {
    const float weights[] = {of_fragment_row(weight, 0), of_fragment_row(weight, 1)};
#pragma unroll
    for (int slot = 0; slot < LANE_CHANNELS; slot++) {
        if (slot == 0 || 4 * slot < args.texture.channels) {
            const int channel = 4 * slot + lane_index() % 4;
            const lk_channel_range range = range_of(net, channel);
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                const int i = output_index(slot, lower);
                float value = lk_channel_value(outputs[i], range);
                if (((args.curves.hdr | args.curves.srgb) >> 4 * slot & 15) != 0) {
                    value = lk_curved(value, args.curves, channel);
                }
                sums[i] += weights[lower] * value;
            }
        }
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

template <bool Packed>
__global__
__launch_bounds__(THREADS,
                  RESIDENT_BLOCKS) void gather_kernel(const __grid_constant__ lk_gather_args args) {
    auto &shared = dynamic_shared<shared_memory>();
    const lk_samples &samples = args.samples;
    const int warp = warp_index(), levels = args.texture.chain.levels;
    const int stride = static_cast<int>(gridDim.x) * BLOCK_ROWS;
    shared.tables.load(args.texture);
    load_network<THREADS>(shared.net, args.texture, LK_FLOAT32);

    for (int start = static_cast<int>(blockIdx.x) * BLOCK_ROWS; start < samples.count;
         start += stride) {
        const int first = start + warp * WARP_ROWS;
        const int index = lk_min(first + lane_index() % WARP_ROWS, samples.count - 1);
        lk_place place = {};
        if (samples.uv) {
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
                samples.uv ? lk_term_of(&samples, shared.tables.mips, levels, place, index, number)
                           : lk_term{lk_region_texel(args.region, index), 1.0f, {}};
            shared.stencils[warp].set(shared.tables, term.texel);
            hidden_fragment rows;
            half2 nodes[WARP_ROWS][LK_CORNERS];
            gather_inputs<Packed, LOAD_BATCH>(rows, nodes, shared.staged[warp],
                                              shared.stencils[warp], shared.tables, args.texture);
            output_fragment outputs;
            run_network(outputs, rows, shared.net);
            add_term(sums, outputs, term.weight, shared.net, args);
            weights += term.weight;
        }
        if (samples.filter >= LK_BILINEAR) {
            normalize(sums, weights);
        }
        write_rows(args, sums, first);
    }
}

template <bool Packed> lk_status gather(const lk_gather_args &args, lk_target target) {
    launch_shape shape{};
    LK_TRY(resident_shape<gather_kernel<Packed>>(
        target.device, [](int) { return sizeof(shared_memory); }, &shape));
    shape.blocks = lk_min(shape.blocks, lk_ceil_div(args.samples.count, BLOCK_ROWS));
    return launch(gather_kernel<Packed>, shape, target, args);
}

} // namespace

lk_status lk_gather_cuda(const lk_gather_args *args, lk_target target) {
    return args->texture.packed ? gather<true>(*args, target) : gather<false>(*args, target);
}
