/* The input stage on the CPU. A task is a row of tokens, which it takes 16 at a time: it gathers
   their 64 positions one by one, then finishes, dithers and multiplies them as vectors. */
#include "core/simd.h"
#include "upscaler/math.h"

enum { TOKENS = LK_PADDING / 2, POSITIONS = LK_TOKEN_POSITIONS * TOKENS };

typedef struct {
    lk_embed_args args;
    lk_moment now;
    LK_ALIGNED float weights[LK_TOKEN_POSITIONS][LK_FEATURES][LK_TOKEN_CHANNELS];
    LK_ALIGNED float bias[LK_TOKEN_CHANNELS];
} job;

/* Positions are ordered by their place in a token, and then by token. */
typedef struct {
    int left, top;
    LK_ALIGNED float gathered[LK_GATHERED][POSITIONS];
    LK_ALIGNED float features[LK_FEATURES][POSITIONS];
    LK_ALIGNED uint16_t noise[POSITIONS];
} tile;

LK_INLINE int x_of(const tile *tile, int position) {
    return tile->left + position % TOKENS * 2 + position / TOKENS % 2;
}

LK_INLINE int y_of(const tile *tile, int position) {
    return tile->top + position / (2 * TOKENS);
}

LK_INLINE void gather(const job *restrict job, tile *restrict tile, bool packed) {
    const lk_frame_inputs *inputs = &job->args.inputs;
    const int width = inputs->axes[0].size, height = inputs->axes[1].size;
    for (int position = 0; position < POSITIONS; position++) {
        const int x = x_of(tile, position), y = y_of(tile, position);
        const lk_position at = lk_locate(inputs, x, y, packed);
        float gathered[LK_GATHERED];
        lk_gather(inputs, &job->now, &at, packed, gathered);
        LK_UNROLL
        for (int i = 0; i < LK_GATHERED; i++) {
            tile->gathered[i][position] = gathered[i];
        }
        tile->noise[position] = lk_noise_of(job->args.noise, &job->now, x, y);
        for (int k = 0; k < 3 && x < width && y < height; k++) {
            const uint32_t pair = lk_pack_halves(at.candidates[k][0], at.candidates[k][1]);
            memcpy(&job->args.candidates[2 * ((k * height + y) * width + x)], &pair, sizeof pair);
        }
    }
}

LK_INLINE void finish(const job *restrict job, tile *restrict tile, bool ldr) {
    for (int position = 0; position < POSITIONS; position++) {
        float gathered[LK_GATHERED], features[LK_FEATURES];
        LK_UNROLL
        for (int i = 0; i < LK_GATHERED; i++) {
            gathered[i] = tile->gathered[i][position];
        }
        lk_finish(gathered, &job->now, job->args.inputs.change_gain, ldr, false, features);
        LK_UNROLL
        for (int i = 0; i < LK_FEATURES; i++) {
            tile->features[i][position] = features[i];
        }
    }
}

static void dither(tile *tile) {
    for (int i = 0; i < LK_FEATURES; i++) {
        for (int position = 0; position < POSITIONS; position++) {
            float *feature = &tile->features[i][position];
            *feature = lk_e4m3_to_float(
                lk_dither_to_e4m3(lk_finite_or_zero(*feature), tile->noise[position]));
        }
    }
}

static void write_features(const lk_embed_args *args, const tile *tile) {
    for (int position = 0; position < POSITIONS; position++) {
        const int64_t row = (int64_t)y_of(tile, position) * args->inputs.axes[0].padded_size;
        uint8_t *slots = &args->features[(row + x_of(tile, position)) * LK_SLOTS];
        memset(slots, 0, LK_SLOTS);
        for (int i = 0; i < LK_FEATURES; i++) {
            slots[lk_slot_of(i)] = lk_float_to_e4m3(tile->features[i][position]);
        }
    }
}

static void write_tokens(const job *job, const tile *tile) {
    LK_ALIGNED float sums[TOKENS * LK_TOKEN_CHANNELS];
    LK_ALIGNED uint8_t codes[TOKENS * LK_TOKEN_CHANNELS];
    for (int token = 0; token < TOKENS; token++) {
        memcpy(&sums[token * LK_TOKEN_CHANNELS], job->bias, sizeof job->bias);
    }
    for (int group = 0; group < LK_TOKEN_POSITIONS; group++) {
        lk_multiply((lk_product){.rows = TOKENS,
                                 .columns = LK_TOKEN_CHANNELS,
                                 .depth = LK_FEATURES,
                                 .a = &tile->features[0][0] + group * TOKENS,
                                 .a_row = 1,
                                 .a_column = POSITIONS,
                                 .b = &job->weights[group][0][0],
                                 .start = sums,
                                 .start_stride = LK_TOKEN_CHANNELS,
                                 .out = sums});
        if (job->args.exact || group == LK_TOKEN_POSITIONS - 1) {
            for (int i = 0; i < TOKENS * LK_TOKEN_CHANNELS; i++) {
                sums[i] = lk_half_to_float(lk_float_to_half(sums[i]));
            }
        }
    }
    for (int i = 0; i < TOKENS * LK_TOKEN_CHANNELS; i++) {
        codes[i] = lk_float_to_e4m3(lk_clamp_keeping_nan(sums[i], -LK_TOKEN_LIMIT, LK_TOKEN_LIMIT));
    }
    for (int i = 0; i < TOKENS * LK_TOKEN_CHANNELS; i += LK_TOKEN_CHANNELS / 2) {
        const int column = tile->left / 2 + i / LK_TOKEN_CHANNELS;
        const int64_t offset =
            lk_token_offset(&job->args, column, tile->top / 2, i % LK_TOKEN_CHANNELS);
        memcpy(&job->args.tokens[offset], &codes[i], LK_TOKEN_CHANNELS / 2);
    }
}

static void embed_row(const void *context, int row) {
    const job *job = context;
    const lk_frame_inputs *inputs = &job->args.inputs;
    tile tile;
    tile.top = 2 * row;
    for (tile.left = 0; tile.left < inputs->axes[0].padded_size; tile.left += 2 * TOKENS) {
        if (inputs->packed) {
            gather(job, &tile, true);
        } else {
            gather(job, &tile, false);
        }
        if (inputs->ldr) {
            finish(job, &tile, true);
        } else {
            finish(job, &tile, false);
        }
        dither(&tile);
        if (job->args.features) {
            write_features(&job->args, &tile);
        }
        write_tokens(job, &tile);
    }
}

lk_status LK_CPU_BUILD(lk_embed)(const lk_embed_args *args, lk_target target) {
    (void)target;
    job job = {.args = *args, .now = lk_read_moment(&args->inputs.scalars)};
    for (int channel = 0; channel < LK_TOKEN_CHANNELS; channel++) {
        job.bias[channel] = lk_half_to_float(args->bias[channel]);
        for (int i = 0; i < LK_TOKEN_POSITIONS * LK_FEATURES; i++) {
            const int group = i / LK_FEATURES,
                      slot = group * LK_SLOTS + lk_slot_of(i % LK_FEATURES);
            job.weights[group][i % LK_FEATURES][channel] =
                lk_e4m3_to_float(args->weights[slot * LK_TOKEN_CHANNELS + channel]);
        }
    }
    lk_parallel_for(args->inputs.axes[1].padded_size / 2, embed_row, &job);
    return LK_OK;
}
