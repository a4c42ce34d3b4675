/* What a fitting step does for each ray; fit.h has the method. */
#ifndef LK_VOXELS_FIT_RAYS_H
#define LK_VOXELS_FIT_RAYS_H

#include "core/random.h"
#include "voxels/fit_background.h"

typedef struct {
    lk_line line;
    uint32_t bytes;
    int image;
} lk_drawn_pixel;

LK_INLINE lk_drawn_pixel lk_draw_pixel(const lk_voxel_step *step, int number) {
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
    const lk_fit_camera *camera = &call->cameras[image];
    const lk_view view = {camera->camera, 0, 0, (int)call->images[image].orthographic,
                          camera->lens};
    const uint32_t within = (uint32_t)(pixel - call->images[image].start);
    const uint32_t width = lk_max((int)call->images[image].width, 1), y = within / width;
    const lk_drawn_pixel drawn = {lk_pixel_line(&view, (int)(within - y * width), (int)y),
                                  call->pixels[pixel], image};
    return drawn;
}

/* Also notes the ray as one that meets nothing, which lk_note_sums then corrects. */
LK_INLINE lk_drawn_ray lk_draw_ray(const lk_voxel_step *step, int number) {
    const lk_voxel_fit_args *call = &step->call;
    const lk_drawn_pixel pixel = lk_draw_pixel(step, number);
    const bool ignored = (call->masked && pixel.bytes == LK_IGNORED_PIXEL) ||
                         !(lk_norm(pixel.line.direction) > 0.0f);
    lk_drawn_ray drawn = {lk_cast(&call->grid, &call->march, &pixel.line), 0, number};
    drawn.ray.count = ignored ? 0 : drawn.ray.count;
    lk_cell cell;
    drawn.first = lk_next_sample(&call->grid, &drawn.ray, 0, &cell);
    const lk_traced_ray traced = {{0.0f}, 1.0f, 0.0f, pixel.bytes, ignored ? -1 : pixel.image};
    step->traced[number] = traced;
    return drawn;
}

/* The weight of lk_spread_integral in the gradient of an optical depth. The kernels' loss is
   3 rays / 2 times the usual one. */
LK_INLINE float lk_spread_weight(const lk_voxel_fit_args *call, const lk_ray *ray) {
    return 3.0f * call->spread * ray->length;
}

/* `sums` are finished, on black. */
LK_INLINE void lk_note_sums(const lk_voxel_step *step, const lk_drawn_ray *drawn,
                            const lk_sums *sums) {
    lk_traced_ray *traced = &step->traced[drawn->number];
    lk_ray_error *error = &step->errors[drawn->number];
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        traced->color[c] = sums->color[c];
        error->direction[c] = drawn->ray.direction[c];
    }
    traced->light = sums->light;
    traced->thickness =
        -lk_spread_weight(&step->call, &drawn->ray) * lk_spread_integral(sums, drawn->ray.count);
    error->length = drawn->ray.length;
}

/* Finishes a traced ray, compares it with its pixel, and returns the squared error. */
LK_INLINE float lk_judge_ray(const lk_voxel_step *step, int number, bool surrounded,
                             lk_row_locks *locks) {
    const lk_voxel_fit_args *call = &step->call;
    const lk_traced_ray traced = step->traced[number];
    if (traced.image < 0) {
        return 0.0f;
    }
    lk_march march = call->march;
    memcpy(march.background, step->backdrop, sizeof march.background);
    lk_shell_walk walk = {{0.0f}};
    walk.light = traced.light;
    if (surrounded && traced.light > 0.0f) {
        const lk_drawn_pixel pixel = lk_draw_pixel(step, number);
        walk = lk_start_shells(&call->grid.background, &march, &pixel.line, traced.light);
    }
    float behind[3], errors[3], squares = 0.0f;
    lk_see_shells(&call->grid.background, &march, walk, false, behind);

    const float alpha = (float)(traced.pixel >> 24) / 255.0f;
    float thickness = traced.thickness + 1.5f * call->beta * lk_beta_slope(traced.light) +
                      call->alpha_weight * (1.0f - traced.light - alpha) * traced.light;
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float color = traced.color[c] + behind[c];
        const float pixel =
            (float)(traced.pixel >> 8 * c & 255) / (255.0f * call->cameras[traced.image].gain[c]);
        errors[c] = color - (pixel * alpha + march.background[c] * (1.0f - alpha));
        step->errors[number].error[c] = errors[c];
        thickness -= errors[c] * color;
        squares += errors[c] * errors[c];
    }
    step->errors[number].thickness = thickness;
    lk_teach_background(step, &march, &walk, behind, errors, locks);
    return squares;
}

/* A sample's part in the fields of a record. `sums` include the sample. */
LK_INLINE void lk_record_terms(const lk_voxel_fit_args *call, const lk_ray *ray,
                               const lk_sample *sample, const lk_sums *sums, bool spread,
                               float terms[8]) {
    terms[3] = sample->opaque ? 0.0f : 1.0f;
    for (int c = 0; c < 3; c++) {
        terms[c] = terms[3] * (sums->light * lk_larger(sample->color[c], 0.0f) + sums->color[c]);
        terms[4 + c] = sample->color[c] >= 0.0f ? lk_weight(sample) : 0.0f;
    }
    terms[7] = 1.5f * (float)call->rays * call->sparsity * lk_sparsity_slope(sample->sigma);
    if (spread) {
        terms[7] += terms[3] * ray->length * lk_spread_weight(call, ray) *
                    lk_spread_integral(sums, sample->index);
    }
}

LK_INLINE uint32_t lk_bfloat_pair(float low, float high) {
    return (lk_float_bits(low) + 0x8000u) >> 16 | ((lk_float_bits(high) + 0x8000u) & 0xffff0000u);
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

#endif
