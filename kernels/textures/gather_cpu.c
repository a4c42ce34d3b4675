/* Sampling, and decoding any region, on the CPU. A task owns a run of 64-texel tiles. */
#include "textures/gather_cpu.h"

#include "core/pool.h"

enum { TASK_TEXELS = 16 * TILE_TEXELS };

typedef struct {
    const lk_gather_args *args;
    const network *net;
} gathering;

/* Turns a tile's outputs into values. */
static void finish_values(float *restrict outputs, const network *net, lk_curves curves) {
    for (int at = 0; at < TILE_VALUES; at += OUTPUTS) {
#pragma GCC unroll 1
        for (int c = 0; c < OUTPUTS; c++) {
            outputs[at + c] = lk_channel_value(outputs[at + c], channel_range(net, c));
        }
    }
    for (int c = 0; c < OUTPUTS; c++) {
        for (int at = c; (curves.hdr | curves.srgb) >> c & 1 && at < TILE_VALUES; at += OUTPUTS) {
            outputs[at] = lk_curved(outputs[at], curves, c);
        }
    }
}

LK_INLINE void write_as(lk_dtype dtype, const lk_gather_args *args, const float *values,
                        int first) {
    LK_ALIGNED float samples[TILE_VALUES]; /* large enough for any type */
    for (int i = 0; i < TILE_VALUES; i++) {
        lk_store_sample(samples, dtype, i,
                        lk_float_to_sample(dtype, lk_clamp_to_sample(dtype, values[i])));
    }
    const ptrdiff_t bytes = lk_sample_bytes(dtype);
    for (int row = 0; row < lk_min(TILE_TEXELS, args->samples.count - first); row++) {
        memcpy((char *)args->out.data + bytes * lk_gathered_offset(args, first + row),
               (char *)samples + bytes * row * OUTPUTS, bytes * args->texture.channels);
    }
}

static void write_values(const lk_gather_args *args, const float *values, int first) {
    switch (args->out.dtype) {
    case LK_UINT8:
        write_as(LK_UINT8, args, values, first);
        break;
    case LK_UINT16:
        write_as(LK_UINT16, args, values, first);
        break;
    case LK_FLOAT16:
        write_as(LK_FLOAT16, args, values, first);
        break;
    default:
        write_as(LK_FLOAT32, args, values, first);
    }
}

static void gather_tile(const lk_gather_args *args, const network *net, int first) {
    const lk_texture *texture = &args->texture;
    LK_ALIGNED float even[ACTIVATIONS], odd[ACTIVATIONS], sums[TILE_VALUES] = {0};
    float weights[TILE_TEXELS] = {0};
    lk_term terms[TILE_TEXELS];
    texel_reads reads[TILE_TEXELS];
    for (int number = 0; number < lk_term_count(args->samples.filter, texture->chain.levels);
         number++) {
        if (args->samples.uv) {
            find_terms(terms, reads, texture, &args->samples, first, number);
        } else {
            for (int row = 0; row < TILE_TEXELS; row++) {
                const int index = lk_min(first + row, args->samples.count - 1);
                terms[row].weight = 1.0f;
                reads[row] = reads_of(texture, lk_region_texel(args->region, index));
            }
        }
        gather_inputs(even, texture, reads);
        run_network(even, odd, net);
        finish_values(odd, net, args->curves);
        for (int row = 0; row < TILE_TEXELS; row++) {
#pragma GCC unroll 1
            for (int c = 0; c < OUTPUTS; c++) {
                sums[row * OUTPUTS + c] += terms[row].weight * odd[row * OUTPUTS + c];
            }
            weights[row] += terms[row].weight;
        }
    }
    /* Weights add up to 1 only roughly, and a mask's 1 must stay 1. */
    for (int i = 0; args->samples.filter >= LK_BILINEAR && i < TILE_VALUES; i++) {
        sums[i] /= weights[i / OUTPUTS];
    }
    write_values(args, sums, first);
}

static void gather_tiles(const void *context, int task) {
    const gathering *job = context;
    const int end = lk_min((task + 1) * TASK_TEXELS, job->args->samples.count);
    for (int first = task * TASK_TEXELS; first < end; first += TILE_TEXELS) {
        gather_tile(job->args, job->net, first);
    }
}

lk_status LK_CPU_BUILD(lk_gather)(const lk_gather_args *args, lk_target target) {
    (void)target;
    network net;
    prepare_network(&net, &args->texture, LK_FLOAT32);
    lk_parallel_for(lk_ceil_div(args->samples.count, TASK_TEXELS), gather_tiles,
                    &(gathering){args, &net});
    return LK_OK;
}
