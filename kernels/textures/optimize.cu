/* The optimisers on the GPU.

   step_network: a block owns one row of parameters. It adds the row's partials, which are still in
   the L2 cache, with its layer's basis in shared memory. Latency bounds it.
   step_latents: a thread owns two latents. It moves 28 bytes for each, which bounds it. */
#include "core/launch.cuh"
#include "textures/stages.h"

namespace {

using namespace lk;

constexpr int THREADS = 256, WARPS = THREADS / WARP;
static_assert(LK_MAX_PARTIALS <= THREADS);

/* Thread i < LK_BASIS receives entry i of the row's sum; `extra` is where the last entry lies. */
__device__ __forceinline__ float sum_row(lk_partials all, int row, int extra) {
    constexpr int QUADS = LK_WIDTH / 4, SHARES = THREADS / QUADS;
    __shared__ float4 shares[SHARES][QUADS];
    __shared__ float extras[WARPS];
    const int thread = static_cast<int>(threadIdx.x);

    const lk_partials some = lk_partials_with(all, row * LK_WIDTH);
    float last = 0.0f;
    float4 quad = {};
#pragma unroll 1
    for (int first = 0; first < some.count; first += LK_MAX_PARTIALS) {
        const float *partials = some.data + first * LK_PARTIAL_FLOATS;
        const int count = lk_min(some.count - first, LK_MAX_PARTIALS);
        const float extra_term =
            thread < count ? partials[thread * LK_PARTIAL_FLOATS + extra] : 0.0f;
        float4 terms[LK_MAX_PARTIALS / SHARES] = {};
#pragma unroll
        for (int i = 0; i < LK_MAX_PARTIALS / SHARES; i++) {
            const int partial = i * SHARES + thread / QUADS;
            if (partial < count) {
                terms[i] = *reinterpret_cast<const float4 *>(
                    &partials[partial * LK_PARTIAL_FLOATS + row * LK_WIDTH + thread % QUADS * 4]);
            }
        }
#pragma unroll
        for (const float4 &term : terms) {
            quad = make_float4(quad.x + term.x, quad.y + term.y, quad.z + term.z, quad.w + term.w);
        }
        last += extra_term;
    }
    shares[thread / QUADS][thread % QUADS] = quad;
    last = warp_sum(last);
    if (thread % WARP == 0) {
        extras[thread / WARP] = last;
    }
    __syncthreads();

    float sum = 0.0f;
    if (thread < LK_WIDTH) {
        for (const auto &share : shares) {
            sum += reinterpret_cast<const float *>(share)[thread];
        }
    } else if (thread == LK_WIDTH) {
        for (const float term : extras) {
            sum += term;
        }
    }
    return sum;
}

__device__ __forceinline__ int row_size(int row) {
    return row < LK_NEURONS ? LK_BASIS : LK_WIDTH;
}

__device__ __forceinline__ int bias_of(int row) {
    return LK_BIASES_AT + lk_min(row, LK_NEURONS - 1);
}

__global__ __launch_bounds__(THREADS) void sum_partials_kernel(lk_sum_partials_args args) {
    const int row = static_cast<int>(blockIdx.x), i = static_cast<int>(threadIdx.x);
    const float sum = sum_row(args.partials, row, bias_of(row));
    if (i < row_size(row)) {
        args.sum[lk_row_entry(row, i)] += sum;
    }
}

/* A warp for each level. */
__device__ __forceinline__ void add_totals(const lk_step_network_args &args) {
    for (int level = static_cast<int>(threadIdx.x / WARP); level < LK_MAX_LEVELS; level += WARPS) {
        const int at = LK_ERRORS_AT + 2 * level;
        const lk_partials some = lk_partials_with(args.partials, at);
        float error = 0.0f, texels = 0.0f;
        for (int p = lane_index(); p < some.count; p += WARP) {
            error += some.data[p * LK_PARTIAL_FLOATS + at];
            texels += some.data[p * LK_PARTIAL_FLOATS + at + 1];
        }
        error = warp_sum(error);
        texels = warp_sum(texels);
        if (lane_index() == 0 && some.count > 0) {
            lk_add_to_totals(args.totals, level, error, texels);
        }
    }
}

/* Counts the step once, however many of its rows were skipped. */
__device__ __forceinline__ void count_skipped(lk_training_totals *totals, int step) {
    const auto mark = static_cast<unsigned long long>(__double_as_longlong(step + 1.0));
    if (atomicExch(reinterpret_cast<unsigned long long *>(&totals->last_skipped_step), mark) !=
        mark) {
        atomicAdd(&totals->skipped_steps, 1.0);
    }
}

__global__ __launch_bounds__(THREADS) void step_network_kernel(
    const __grid_constant__ lk_step_network_args args) {
    constexpr int BASIS_FLOATS = LK_BASIS * LK_BASIS;
    __shared__ float basis[BASIS_FLOATS]; /* an odd row length suits both directions */
    __shared__ float2 moments[LK_BASIS];
    __shared__ float steps[LK_BASIS];
    const int row = static_cast<int>(blockIdx.x), i = static_cast<int>(threadIdx.x);
    if (row == lk_live_rows(args.partials)) {
        add_totals(args);
        return;
    }
    const bool rotated = row < LK_NEURONS, active = i < row_size(row);
    const lk_adam adam = lk_row_adam(&args, row);
    const int entry = lk_row_entry(row, active ? i : 0);
    const float parameter = args.parameters[entry];
    const float old_momentum = args.momentum[entry], old_variance = args.variance[entry];
    if (rotated) {
#pragma unroll
        for (int k = 0; k < BASIS_FLOATS; k += THREADS) {
            if (k + i < BASIS_FLOATS) {
                basis[k + i] = __ldg(&args.basis[row / LK_WIDTH * BASIS_FLOATS + k + i]);
            }
        }
    }

    float gradient = sum_row(args.partials, row, bias_of(row));
    float momentum = lk_adam_momentum(adam, old_momentum, gradient);
    if (active) {
        moments[i] = make_float2(gradient, momentum);
    }
    if (__syncthreads_or(active && !lk_is_finite(gradient * gradient))) {
        if (active) {
            args.gradient[entry] = 0.0f;
        }
        if (i == 0) {
            count_skipped(args.totals, args.step);
        }
        return;
    }

    float step = 0.0f;
    if (active) {
        args.gradient[entry] = gradient;
        args.momentum[entry] = momentum;
        if (rotated) {
            gradient = momentum = 0.0f;
#pragma unroll
            for (int k = 0; k < LK_BASIS; k++) {
                gradient += moments[k].x * basis[k * LK_BASIS + i];
                momentum += moments[k].y * basis[k * LK_BASIS + i];
            }
        }
        const float variance = lk_adam_variance(adam, old_variance, gradient);
        args.variance[entry] = variance;
        steps[i] = step = lk_adam_step(adam, momentum, variance);
    }
    __syncthreads();
    if (active) {
        if (rotated) {
            step = 0.0f;
#pragma unroll
            for (int k = 0; k < LK_BASIS; k++) {
                step += steps[k] * basis[i * LK_BASIS + k];
            }
        }
        args.parameters[entry] =
            parameter - (step + (rotated && i < LK_WIDTH ? args.shrink * parameter : 0.0f));
    }
}

__global__ __launch_bounds__(THREADS) void step_latents_kernel(lk_step_latents_args args) {
    if (thread_number() >= args.count / 2) {
        return;
    }
    const int pair = args.first / 2 + thread_number();
    const lk_latent_state &state = args.latents;
    float2 &values = reinterpret_cast<float2 *>(state.value)[pair];
    uint2 &moments = reinterpret_cast<uint2 *>(state.moments)[pair];
    const uint32_t random[] = {lk_random_bits(args.key, 2 * pair),
                               lk_random_bits(args.key, 2 * pair + 1)};
    lk_latent both[2];
    if (args.start) {
        both[0] = lk_first_latent(args.key, 2 * pair);
        both[1] = lk_first_latent(args.key, 2 * pair + 1);
    } else {
        const float2 value = values;
        const uint2 moment = moments;
        const uint64_t gradient = state.gradient[pair];
        both[0] = {value.x, moment.x};
        both[1] = {value.y, moment.y};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            both[i] = lk_step_latent(both[i], static_cast<float>(lk_split_fixed(gradient, i)),
                                     args.adam, args.levels, args.course, random[i]);
        }
    }
    values = make_float2(both[0].value, both[1].value);
    moments = make_uint2(both[0].moments, both[1].moments);
    reinterpret_cast<float2 *>(state.noisy)[pair] =
        make_float2(lk_noisy_latent(both[0], args.levels, args.course, random[0]),
                    lk_noisy_latent(both[1], args.levels, args.course, random[1]));
    state.gradient[pair] = 0;
}

__global__ __launch_bounds__(THREADS) void pack_latents_kernel(lk_pack_latents_args args) {
    const int byte = thread_number();
    if (byte < args.bytes) {
        args.codes[byte] = lk_packed_byte(&args, byte);
    }
}

} // namespace

lk_status lk_sum_partials_cuda(const lk_sum_partials_args *args, lk_target target) {
    return launch(sum_partials_kernel, {lk_live_rows(args->partials), THREADS}, target, *args);
}

lk_status lk_step_network_cuda(const lk_step_network_args *args, lk_target target) {
    return launch(step_network_kernel, {lk_live_rows(args->partials) + 1, THREADS}, target, *args);
}

lk_status lk_step_latents_cuda(const lk_step_latents_args *args, lk_target target) {
    const int blocks = lk_ceil_div(args->count / 2, THREADS);
    return launch(step_latents_kernel, {blocks, THREADS}, target, *args);
}

lk_status lk_pack_latents_cuda(const lk_pack_latents_args *args, lk_target target) {
    return launch(pack_latents_kernel, {lk_ceil_div(args->bytes, THREADS), THREADS}, target, *args);
}
