/* Fitting a grid to images, in rounds of steps.

   A step has no gradient buffer and no second pass over its rays. While a ray is rendered, each
   voxel that it visits gets a record, which is pushed on that row's list. The gradient is linear in
   the ray's error, so a record holds the coefficients and is complete before the error is known.
   The update then walks each row's list. It sums in integers, so the order of a list does not
   matter and a run repeats bit for bit. */
#ifndef LK_VOXELS_FIT_H
#define LK_VOXELS_FIT_H

#include "core/random.h"
#include "voxels/gradient.h"
#include "voxels/updates.h"

enum { LK_FIT_COLUMNS = LK_MAX_WIDTH + 1, LK_SHARED_MOMENTS = 4, LK_MAX_ROUND = 256 };

/* What changes from step to step. Weights are those of the mean squared error's gradient. */
typedef struct {
    float density_rate, color_rate;
    float density_variation, color_variation; /* of each term of the total variation */
} lk_voxel_rates;

typedef struct {
    int64_t start; /* its first pixel; increasing */
    int64_t width, orthographic;
} lk_fit_image;

typedef struct {
    lk_grid grid; /* with nine harmonics; its values and occupancy are written */
    lk_march march;
    float *moments; /* [rows, moment_count]: density's, then each channel's or each harmonic's */
    int moment_count;
    const int32_t *voxels; /* [rows]: where each row lies */

    int image_count;
    int64_t pixel_count;
    const uint32_t *pixels; /* RGBA bytes with straight alpha, image after image */
    const lk_camera *cameras;
    const lk_fit_image *images;

    uint64_t seed, first_ray; /* first_ray counts the rays of all earlier steps */
    int first_step, steps, rays;
    const lk_voxel_rates *schedule; /* [steps], on the host */
    int stratified;                 /* spread a step's pixels evenly, rather than draw each alone */
    float alpha_weight, beta, sparsity;
    float decay, density_epsilon, color_epsilon;
    float growth; /* of the density's rate, for each unit of a voxel's optical depth */
    float band_rates[3], band_decay[3]; /* for harmonics of each degree, times the colour's rate */
    int slices; /* a step applies total variation to one of this many runs of rows; 0 for none */
    float density_smoothing; /* total variation's epsilon, in the world's units */

    /* A step that needs more records than this changes nothing, and neither do the later ones. */
    int capacity;
    int64_t *record_counts; /* [steps] */
    double *squared_errors; /* [steps]: summed over rays and channels */
    void *workspace;
} lk_voxel_fit_args;

/* Depends on the shape, rows, rays, slices and capacity. */
LK_API size_t lk_voxel_fit_bytes(const lk_voxel_fit_args *args);
LK_API lk_status lk_voxel_fit(const lk_voxel_fit_args *args, lk_target target);

typedef struct __attribute__((aligned(32))) {
    int32_t next; /* one more than the index of the row's previous record; 0 ends the list */
    int32_t ray;
    /* Sums over the visit's samples, with trilinear weights. */
    float through[3];   /* the ray's colour if all behind the sample were like it */
    float share;        /* 1 */
    uint32_t packed[2]; /* bfloat16: the sample's weight in each channel, and sparsity's slope */
} lk_record;

typedef struct __attribute__((aligned(32))) {
    float direction[3], length;
    float error[3];  /* the gradient of its colour, without the factor 2 / (3 rays) */
    float thickness; /* what each sample's optical depth gets, besides error . through */
} lk_ray_error;

typedef struct __attribute__((aligned(16))) {
    lk_ray ray;
    int first; /* sample that may not be empty */
    uint32_t pixel;
} lk_drawn_ray;

typedef struct {
    lk_items items; /* the rows that total variation is applied to */
    int first_smoothed;
    lk_voxel_fit_args call;
    int index; /* within the round */
    lk_voxel_rates rates;
    int32_t *heads; /* [rows]: as lk_record.next */
    lk_record *records;
    lk_ray_error *errors; /* [rays] */
    lk_drawn_ray *queue;  /* [rays]: those that may hit something. The GPU's alone */
    int *queue_lengths;   /* [steps] */
    float *variation;     /* [items, LK_FIT_COLUMNS] */
} lk_voxel_step;

LK_DECLARE_KERNEL(lk_voxel_fit_trace, lk_voxel_step);
LK_DECLARE_KERNEL(lk_voxel_fit_smooth, lk_voxel_step);
LK_DECLARE_KERNEL(lk_voxel_fit_update, lk_voxel_step);

LK_INLINE bool lk_overflowed(const lk_voxel_step *step, int index) {
    return index >= 0 && step->call.record_counts[index] > step->call.capacity;
}

LK_INLINE lk_drawn_ray lk_draw_ray(const lk_voxel_step *step, int number) {
    const lk_voxel_fit_args *call = &step->call;
    const uint32_t key = lk_random_key(call->seed, call->first_step + step->index);
    /* Multiples of the golden ratio fill [0, 1) evenly, over a step and over the run. */
    const uint64_t count = call->first_ray + (uint64_t)step->index * call->rays + number;
    const uint64_t fraction =
        call->stratified
            ? count * 0x9e3779b97f4a7c15u + ((uint64_t)lk_random_key(call->seed, 0) << 32)
            : (uint64_t)lk_random_bits(key, 2 * number) << 32 | lk_random_bits(key, 2 * number + 1);
    const int64_t pixel = (int64_t)((unsigned __int128)fraction * call->pixel_count >> 64);
    int image = 0;
    for (int end = call->image_count; end - image > 1;) {
        const int middle = (image + end) / 2;
        const bool later = call->images[middle].start <= pixel;
        image = later ? middle : image;
        end = later ? end : middle;
    }
    const lk_view view = {call->cameras[image], 0, 0, (int)call->images[image].orthographic};
    const uint32_t within = (uint32_t)(pixel - call->images[image].start);
    const uint32_t width = lk_max((int)call->images[image].width, 1), y = within / width;
    lk_drawn_ray drawn;
    drawn.pixel = call->pixels[pixel];
    drawn.ray = lk_cast_from(&call->grid, &call->march, &view, (float)(within - y * width) + 0.5f,
                             (float)y + 0.5f);
    lk_cell cell;
    drawn.first = lk_next_sample(&call->grid, &drawn.ray, 0, &cell);
    return drawn;
}

/* Compares a finished ray with its pixel, and returns the squared error. */
LK_INLINE float lk_judge_ray(const lk_voxel_fit_args *call, const lk_drawn_ray *drawn,
                             const lk_sums *sums, lk_ray_error *out) {
    const float alpha = (float)(drawn->pixel >> 24) / 255.0f;
    /* The loss is 3 rays / 2 times the usual one. */
    float squares = 0.0f;
    out->thickness = call->alpha_weight * (1.0f - sums->light - alpha) * sums->light +
                     1.5f * call->beta * lk_beta_slope(sums->light);
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float color = (float)(drawn->pixel >> 8 * c & 255) / 255.0f;
        out->error[c] =
            sums->color[c] - (color * alpha + call->march.background[c] * (1.0f - alpha));
        out->thickness -= out->error[c] * sums->color[c];
        out->direction[c] = drawn->ray.direction[c];
        squares += out->error[c] * out->error[c];
    }
    out->length = drawn->ray.length;
    return squares;
}

/* A sample's part in the fields of a record. `sums` include the sample. */
LK_INLINE void lk_record_terms(const lk_sample *sample, const lk_sums *sums, float terms[8]) {
    terms[3] = sample->opaque ? 0.0f : 1.0f;
    for (int c = 0; c < 3; c++) {
        terms[c] = terms[3] * (sums->light * lk_larger(sample->color[c], 0.0f) + sums->color[c]);
        terms[4 + c] = sample->color[c] >= 0.0f ? lk_weight(sample) : 0.0f;
    }
    terms[7] = lk_sparsity_slope(sample->sigma);
}

LK_INLINE uint32_t lk_bfloat_pair(float low, float high) {
    return (lk_float_bits(low) + 0x8000u) >> 16 | ((lk_float_bits(high) + 0x8000u) & 0xffff0000u);
}

LK_INLINE float lk_packed_term(const lk_record *record, int term) {
    const uint32_t pair = record->packed[term / 2];
    return lk_bits_float(term % 2 ? pair & 0xffff0000u : pair << 16);
}

LK_INLINE void lk_push_record(const lk_voxel_step *step, int64_t place, int row, int ray,
                              const float sums[8]) {
    if (place < step->call.capacity) {
        const lk_record record = {
            lk_atomic_swap(&step->heads[row], (int32_t)place + 1),
            ray,
            {sums[0], sums[1], sums[2]},
            sums[3],
            {lk_bfloat_pair(sums[4], sums[5]), lk_bfloat_pair(sums[6], sums[7])}};
        step->records[place] = record;
    }
}

/* The whole gradient of the total variation for one row: from its own term, and from those of the
   three voxels before it. */
LK_INLINE void lk_smooth_item(const lk_voxel_step *step, int index, lk_share share) {
    const lk_grid *grid = &step->call.grid;
    int voxel[3];
    lk_coordinates(grid->shape, step->call.voxels[step->first_smoothed + index], voxel);
    lk_stencil stencils[4];
    LK_UNROLL
    for (int back = 0; back < 4; back++) {
        stencils[back] = lk_stencil_at(grid, voxel, back);
    }
    for (int column = share.first; column < LK_FIT_COLUMNS; column += share.stride) {
        const bool is_density = column == LK_MAX_WIDTH;
        const float epsilon = is_density ? step->call.density_smoothing : LK_VARIATION_EPSILON;
        const float weights[3] = {1.0f, 1.0f, 1.0f};
        float sum = 0.0f;
        LK_UNROLL
        for (int back = 0; back < 4; back++) {
            float gradient[4];
            lk_variation(grid, &stencils[back], column, weights, epsilon, gradient);
            sum += back == 3 || voxel[back % 3] > 0 ? gradient[back] : 0.0f;
        }
        step->variation[(int64_t)index * LK_FIT_COLUMNS + column] =
            sum * (is_density ? step->rates.density_variation : step->rates.color_variation);
    }
}

LK_INLINE bool lk_is_smoothed(const lk_voxel_step *step, int row) {
    return (unsigned)(row - step->first_smoothed) < (unsigned)step->items.count;
}

/* Sums a row's list, which starts at `next`, and its total variation. */
LK_INLINE void lk_gather_gradient(const lk_voxel_step *step, int row, int32_t next,
                                  float gradient[LK_FIT_COLUMNS]) {
    /* In fixed point. A colour's term is 32 bits and a harmonic 14, which leaves room for 2^17 of
       the largest products. */
    const float color_unit = 0x1p28f, harmonic_unit = 0x1p14f, density_unit = 0x1p42f;
    const float scale = 2.0f / 3.0f / (float)step->call.rays;
    const float voxels = step->call.grid.scale[0]; /* lengths in voxels fit any world's units */
    const float sparsity = step->call.sparsity / scale;
    int64_t sums[LK_FIT_COLUMNS] = {0};
    lk_record ahead = step->records[lk_max(next, 1) - 1];
    while (next) {
        const lk_record record = ahead;
        const lk_ray_error ray = step->errors[record.ray];
        next = record.next;
        if (next) {
            ahead = step->records[next - 1];
        }
        float basis[LK_MAX_BASIS], thickness = record.share * ray.thickness;
        lk_harmonics(ray.direction, basis);
        LK_UNROLL
        for (int c = 0; c < 3; c++) {
            thickness += ray.error[c] * record.through[c];
            const float term = lk_clamp(ray.error[c] * lk_packed_term(&record, c), -7.0f, 7.0f);
            const int32_t whole = (int32_t)(term * color_unit);
            LK_UNROLL
            for (int k = 0; k < LK_MAX_BASIS; k++) {
                sums[c * LK_MAX_BASIS + k] += (int64_t)whole * lk_round(basis[k] * harmonic_unit);
            }
        }
        const float to_density = ray.length * thickness + sparsity * lk_packed_term(&record, 3);
        sums[LK_MAX_WIDTH] += (int64_t)(lk_clamp(voxels * to_density, -7.0f, 7.0f) * density_unit);
    }
    LK_UNROLL
    for (int column = 0; column < LK_FIT_COLUMNS; column++) {
        gradient[column] = (float)sums[column] * (scale / density_unit); /* both units are 2^42 */
    }
    gradient[LK_MAX_WIDTH] /= voxels;
    if (lk_is_smoothed(step, row)) {
        const float *variation = (const float *)__builtin_assume_aligned(
            step->variation + (int64_t)(row - step->first_smoothed) * LK_FIT_COLUMNS, 16);
        LK_UNROLL
        for (int column = 0; column < LK_FIT_COLUMNS; column++) {
            gradient[column] += variation[column];
        }
    }
}

/* RMSProp. `sh` is the row's harmonics, wherever the caller holds them. */
LK_INLINE void lk_update_row(const lk_voxel_step *step, int row, bool shared,
                             const float gradient[LK_FIT_COLUMNS], float *sh) {
    const lk_voxel_fit_args *call = &step->call;
    const int count = shared ? LK_SHARED_MOMENTS : LK_FIT_COLUMNS;
    float *stored = (float *)__builtin_assume_aligned(call->moments + (int64_t)row * count, 16);
    float moments[LK_FIT_COLUMNS];
    LK_UNROLL
    for (int i = 0; i < count; i++) {
        moments[i] = stored[i];
    }
    const float to_density = gradient[LK_MAX_WIDTH];
    const float density = call->grid.values.density[row];
    const float depth = lk_clamp(fabsf(density) * lk_inverse(call->grid.scale[0]), 0.0f, 8.0f);
    call->grid.values.density[row] =
        density - step->rates.density_rate * lk_madd(call->growth, depth, 1.0f) * to_density *
                      lk_rmsprop_scale(&moments[0], to_density * to_density, call->decay,
                                       call->density_epsilon);
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float *to_sh = gradient + c * LK_MAX_BASIS;
        float scale = 0.0f, squares = 0.0f;
        if (shared) {
            LK_UNROLL
            for (int k = 0; k < LK_MAX_BASIS; k++) {
                squares = lk_madd(to_sh[k], to_sh[k], squares);
            }
            scale = lk_rmsprop_scale(&moments[1 + c], squares * (1.0f / LK_MAX_BASIS), call->decay,
                                     call->color_epsilon);
        }
        LK_UNROLL
        for (int k = 0; k < LK_MAX_BASIS; k++) {
            const int column = c * LK_MAX_BASIS + k, band = (k > 0) + (k > 3);
            if (!shared) {
                scale = lk_rmsprop_scale(&moments[1 + column], to_sh[k] * to_sh[k], call->decay,
                                         call->color_epsilon);
            }
            sh[column] -= step->rates.color_rate * (call->band_rates[band] * scale * to_sh[k] +
                                                    call->band_decay[band] * sh[column]);
        }
    }
    LK_UNROLL
    for (int i = 0; i < count; i++) {
        stored[i] = moments[i];
    }
}

#endif
