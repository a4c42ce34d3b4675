/* Decoding all of a level 0 whose cell is 4, on the CPU. A task owns a run of tiles, and its own
   sums of squared error. */
#include "core/pool.h"
#include "textures/network_cpu.h"

enum { MAX_TASKS = 256 };

typedef struct {
    const lk_texture_decode_args *args;
    const network *net;
    int tiles, tasks;
    double (*errors)[OUTPUTS]; /* a row per task */
} decoding;

/* Writes the tile, and leaves in `values` what a reader of it would get back. */
LK_INLINE void write_tile_as(lk_dtype dtype, float *restrict values, const decoding *job,
                             tile_area area) {
    LK_ALIGNED float samples[TILE_VALUES]; /* large enough for any type */
    for (int at = 0; at < TILE_VALUES; at += OUTPUTS) {
#pragma GCC unroll 1
        for (int c = 0; c < OUTPUTS; c++) {
            const float value = lk_channel_value(values[at + c], channel_range(job->net, c));
            const uint32_t bits = lk_float_to_sample(dtype, value);
            lk_store_sample(samples, dtype, at + c, bits);
            values[at + c] = lk_sample_to_float(dtype, bits);
        }
    }
    const lk_image *out = &job->args->out;
    const ptrdiff_t bytes = lk_sample_bytes(dtype);
    const size_t texel_bytes = bytes * job->args->texture.channels;
    for (int y = 0; y < area.height; y++) {
        /* Whole-vector copies overlap, each overwriting the padding of the one before. */
        char row[sizeof(float) * TILE * OUTPUTS];
        for (int x = 0; x < TILE; x++) {
            memcpy(row + x * texel_bytes, (char *)samples + bytes * (y * TILE + x) * OUTPUTS,
                   bytes * OUTPUTS);
        }
        memcpy((char *)out->data + bytes * lk_image_offset(out, area.x, area.y + y, 0), row,
               texel_bytes * area.width);
    }
}

static void write_tile(float *values, const decoding *job, tile_area area) {
    switch (job->args->out.dtype) {
    case LK_UINT8:
        write_tile_as(LK_UINT8, values, job, area);
        break;
    case LK_UINT16:
        write_tile_as(LK_UINT16, values, job, area);
        break;
    case LK_FLOAT16:
        write_tile_as(LK_FLOAT16, values, job, area);
        break;
    default:
        write_tile_as(LK_FLOAT32, values, job, area);
    }
}

static void add_errors(double *errors, const float *values, const lk_texture_decode_args *args,
                       tile_area area) {
    LK_ALIGNED float source[TILE_VALUES], counted[TILE_VALUES], sums[OUTPUTS] = {0};
    read_tile(source, counted, &args->source, area, args->texture.channels, args->mask_channel);
    for (int at = 0; at < TILE_VALUES; at += OUTPUTS) {
#pragma GCC unroll 1
        for (int c = 0; c < OUTPUTS; c++) {
            const float error = values[at + c] - source[at + c];
            sums[c] += counted[at + c] != 0.0f ? error * error : 0.0f;
        }
    }
    for (int c = 0; c < OUTPUTS; c++) {
        errors[c] += sums[c];
    }
}

static void decode_tiles(const void *context, int task) {
    const decoding *job = context;
    const lk_texture *texture = &job->args->texture;
    const int columns = lk_ceil_div(job->args->region.width, TILE);
    tile_nodes nodes;
    LK_ALIGNED float even[ACTIVATIONS], odd[ACTIVATIONS];
    memset(job->errors[task], 0, sizeof job->errors[task]);

    const int end = (int)((int64_t)job->tiles * (task + 1) / job->tasks);
    for (int tile = (int)((int64_t)job->tiles * task / job->tasks); tile < end; tile++) {
        const tile_area area = area_of(texture->chain.mips, tile % columns, tile / columns);
        load_nodes(&nodes, texture, tile % columns, tile / columns);
        interpolate(even, job->net, &nodes);
        run_network(even, odd, job->net);
        write_tile(odd, job, area);
        if (job->args->source.data) {
            add_errors(job->errors[task], odd, job->args, area);
        }
    }
}

lk_status LK_CPU_BUILD(lk_decode)(const lk_texture_decode_args *args, lk_target target) {
    (void)target;
    const lk_texture *texture = &args->texture;
    network net;
    double errors[MAX_TASKS][OUTPUTS];
    prepare_network(&net, texture, args->out.dtype);
    const int tiles =
        lk_ceil_div(args->region.width, TILE) * lk_ceil_div(args->region.height, TILE);
    const decoding job = {args, &net, tiles, lk_min(lk_ceil_div(tiles, 4), MAX_TASKS), errors};
    lk_parallel_for(job.tasks, decode_tiles, &job);

    for (int c = 0; args->source.data && c < texture->channels; c++) {
        for (int task = 0; args->valid_channels >> c & 1 && task < job.tasks; task++) {
            args->mse[c] += errors[task][c] / ((double)args->region.width * args->region.height);
        }
    }
    return LK_OK;
}
