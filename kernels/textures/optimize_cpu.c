/* The optimisers on the CPU. */
#include "core/pool.h"
#include "textures/stages.h"

enum { ROWS_PER_TASK = 16, LATENTS_PER_TASK = 4096 };

static void add_partials(float *restrict sum, lk_partials all, int first, int count) {
    const float *restrict partials = all.data; /* the CPU's hold every entry */
    for (int p = 0; p < all.count; p++) {
        for (int i = 0; i < count; i++) {
            sum[i] += partials[p * LK_PARTIAL_FLOATS + first + i];
        }
    }
}

lk_status LK_CPU_BUILD(lk_sum_partials)(const lk_sum_partials_args *args, lk_target target) {
    (void)target;
    add_partials(args->sum, args->partials, 0, LK_PARAMETERS);
    return LK_OK;
}

/* out[k] = sum over i of vector[i] * matrix[i][k] */
static void rotate(float *restrict out, const float *vector, const float *matrix) {
    float sums[LK_WIDTH] = {0}, last = 0.0f;
    for (int i = 0; i < LK_BASIS; i++) {
        for (int k = 0; k < LK_WIDTH; k++) {
            sums[k] += vector[i] * matrix[i * LK_BASIS + k];
        }
        last += vector[i] * matrix[i * LK_BASIS + LK_WIDTH];
    }
    memcpy(out, sums, sizeof sums);
    out[LK_WIDTH] = last;
}

/* `basis` and its transpose are NULL for a row of taps. Returns false if the row was skipped. */
static bool step_row(const lk_step_network_args *args, int row, const float *basis,
                     const float *transpose) {
    const int size = basis ? LK_BASIS : LK_WIDTH;
    const lk_adam adam = lk_row_adam(args, row);
    float gradient[LK_BASIS] = {0}, momentum[LK_BASIS], rotated[2][LK_BASIS], steps[LK_BASIS];
    add_partials(gradient, args->partials, row * LK_WIDTH, LK_WIDTH);
    if (basis) {
        add_partials(&gradient[LK_WIDTH], args->partials, LK_BIASES_AT + row, 1);
    }
    bool finite = true;
    for (int i = 0; i < size; i++) {
        finite &= lk_is_finite(gradient[i] * gradient[i]);
    }
    for (int i = 0; i < size; i++) {
        args->gradient[lk_row_entry(row, i)] = finite ? gradient[i] : 0.0f;
    }
    if (!finite) {
        return false;
    }
    for (int i = 0; i < size; i++) {
        float *stored = &args->momentum[lk_row_entry(row, i)];
        momentum[i] = *stored = lk_adam_momentum(adam, *stored, gradient[i]);
    }
    if (basis) {
        rotate(rotated[0], gradient, basis);
        rotate(rotated[1], momentum, basis);
    }
    for (int i = 0; i < size; i++) {
        float *variance = &args->variance[lk_row_entry(row, i)];
        *variance = lk_adam_variance(adam, *variance, basis ? rotated[0][i] : gradient[i]);
        steps[i] = lk_adam_step(adam, basis ? rotated[1][i] : momentum[i], *variance);
    }
    if (basis) {
        rotate(rotated[0], steps, transpose);
    }
    for (int i = 0; i < size; i++) {
        float *parameter = &args->parameters[lk_row_entry(row, i)];
        const float shrink = basis && i < LK_WIDTH ? args->shrink : 0.0f;
        *parameter -= (basis ? rotated[0][i] : steps[i]) + shrink * *parameter;
    }
    return true;
}

typedef struct {
    const lk_step_network_args *args;
    bool *skipped; /* per task */
} network_step;

static void step_rows(const void *context, int task) {
    const network_step *job = context;
    const int first = task * ROWS_PER_TASK;
    const float *basis =
        first < LK_NEURONS ? &job->args->basis[first / LK_WIDTH * LK_BASIS * LK_BASIS] : NULL;
    float transpose[LK_BASIS * LK_BASIS];
    for (int i = 0; basis && i < LK_BASIS; i++) {
        for (int k = 0; k < LK_BASIS; k++) {
            transpose[k * LK_BASIS + i] = basis[i * LK_BASIS + k];
        }
    }
    const int end = lk_min(first + ROWS_PER_TASK, lk_live_rows(job->args->partials));
    for (int row = first; row < end; row++) {
        job->skipped[task] |= !step_row(job->args, row, basis, basis ? transpose : NULL);
    }
}

lk_status LK_CPU_BUILD(lk_step_network)(const lk_step_network_args *args, lk_target target) {
    (void)target;
    bool skipped[LK_BIASES_AT / LK_WIDTH / ROWS_PER_TASK + 1] = {0};
    const int tasks = lk_ceil_div(lk_live_rows(args->partials), ROWS_PER_TASK);
    lk_parallel_for(tasks, step_rows, &(network_step){args, skipped});

    float totals[2 * LK_MAX_LEVELS] = {0};
    add_partials(totals, args->partials, LK_ERRORS_AT, 2 * LK_MAX_LEVELS);
    for (int level = 0; level < LK_MAX_LEVELS; level++) {
        lk_add_to_totals(args->totals, level, totals[2 * level], totals[2 * level + 1]);
    }
    args->totals->skipped_steps += memchr(skipped, true, sizeof skipped) != NULL;
    return LK_OK;
}

static void step_latents(const void *context, int task) {
    const lk_step_latents_args args = *(const lk_step_latents_args *)context;
    const lk_latent_state state = args.latents;
    const int first = args.first + task * LATENTS_PER_TASK;
    const int count = lk_min(LATENTS_PER_TASK, args.first + args.count - first);
    float gradient[LATENTS_PER_TASK] = {0};
    if (args.start) {
        for (int i = first; i < first + count; i++) {
            state.value[i] = lk_first_latent(args.key, i).value;
            state.moments[i] = 0;
        }
    } else {
        for (int pair = 0; pair < count / 2; pair++) {
            gradient[2 * pair] = (float)lk_split_fixed(state.gradient[first / 2 + pair], 0);
            gradient[2 * pair + 1] = (float)lk_split_fixed(state.gradient[first / 2 + pair], 1);
        }
        for (int i = first; i < first + count; i++) {
            const lk_latent latent =
                lk_step_latent((lk_latent){state.value[i], state.moments[i]}, gradient[i - first],
                               args.adam, args.levels, args.course, lk_random_bits(args.key, i));
            state.value[i] = latent.value;
            state.moments[i] = latent.moments;
        }
    }
    for (int i = first; i < first + count; i++) {
        state.noisy[i] = lk_noisy_latent((lk_latent){state.value[i], state.moments[i]}, args.levels,
                                         args.course, lk_random_bits(args.key, i));
    }
    memset(&state.gradient[first / 2], 0, sizeof(uint64_t) * count / 2);
}

lk_status LK_CPU_BUILD(lk_step_latents)(const lk_step_latents_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(lk_ceil_div(args->count, LATENTS_PER_TASK), step_latents, args);
    return LK_OK;
}

static void pack_latents(const void *context, int task) {
    const lk_pack_latents_args args = *(const lk_pack_latents_args *)context;
    const int end = lk_min((task + 1) * LATENTS_PER_TASK, args.bytes);
    for (int i = task * LATENTS_PER_TASK; i < end; i++) {
        args.codes[i] = lk_packed_byte(&args, i);
    }
}

lk_status LK_CPU_BUILD(lk_pack_latents)(const lk_pack_latents_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(lk_ceil_div(args->bytes, LATENTS_PER_TASK), pack_latents, args);
    return LK_OK;
}
