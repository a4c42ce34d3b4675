/* The tracer's two kernels. An item is one pixel of one frame. */
#ifndef LK_UPSCALER_TRACER_PIXELS_H
#define LK_UPSCALER_TRACER_PIXELS_H

#include "upscaler/tracer_shading.h"

#define LK_BRIGHTEST_SAMPLE 1000.0f

typedef struct {
    int frame, x, y;
    bool exists;    /* patches overhang the frame */
    int64_t offset; /* in pixels */
} lk_traced_pixel;

typedef struct {
    lk_vec3 color, point;
    const lk_scene_stage *stage;
    const lk_scene_pose *pose; /* of the solid that holds the point */
} lk_scene_sample;

LK_INLINE lk_traced_pixel lk_pixel_of_item(int item, const int size[2]) {
    const int columns = lk_ceil_div(size[0], LK_PATCH_WIDTH);
    const int rows = lk_ceil_div(size[1], LK_PATCH_HEIGHT);
    const int patch = item / LK_PATCH_PIXELS, within = item % LK_PATCH_PIXELS;
    lk_traced_pixel pixel;
    pixel.frame = patch / columns / rows;
    pixel.x = patch % columns * LK_PATCH_WIDTH + within % LK_PATCH_WIDTH;
    pixel.y = patch / columns % rows * LK_PATCH_HEIGHT + within / LK_PATCH_WIDTH;
    pixel.exists = pixel.x < size[0] && pixel.y < size[1];
    pixel.offset = ((int64_t)pixel.frame * size[1] + pixel.y) * size[0] + pixel.x;
    return pixel;
}

/* The top 23 bits, in [0, 1). */
LK_INLINE float lk_word_fraction(uint32_t bits) {
    return lk_bits_float(0x3f800000u | bits >> 9) - 1.0f;
}

LK_INLINE float lk_finish_channel(float light, bool ldr, float shoulder) {
    light = lk_clamp(light, 0.0f, LK_BRIGHTEST_SAMPLE);
    if (!ldr) {
        return light;
    }
    const float toned = lk_smaller(light * lk_inverse(1.0f + shoulder * light), 1.0f);
    return toned <= 0.0031308f ? 12.92f * toned
                               : 1.055f * lk_exp2(lk_log2(toned) * (1.0f / 2.4f)) - 0.055f;
}

/* Which viewport holds a position along one axis. The position becomes relative to its centre. */
LK_INLINE int lk_enter_viewport(float *position, int size, int views) {
    const float side = (float)size * lk_inverse((float)views);
    const int index = (int)lk_clamp(*position * lk_inverse(side), 0.0f, (float)(views - 1));
    *position -= ((float)index + 0.5f) * side;
    return index;
}

/* (x, y) is in render pixels. The three words pick a point of the sun. */
LK_INLINE lk_scene_sample lk_sample_scene(const lk_trace_args *args, int frame, float x, float y,
                                          uint32_t sun_x, uint32_t sun_y, uint32_t sun_z) {
    const int column = lk_enter_viewport(&x, args->render_size[0], args->views);
    const int scene =
        lk_enter_viewport(&y, args->render_size[1], args->views) * args->views + column;
    const int64_t shot = (int64_t)frame * args->views * args->views + scene;
    lk_scene_view view;
    view.stage = &args->stages[shot];
    view.objects = &args->objects[(int64_t)scene * args->capacity];
    view.poses = &args->poses[shot * args->capacity];
    view.solids = lk_min(lk_max(view.stage->solids, 1), args->capacity);
    view.count = lk_min(view.stage->objects, args->capacity);

    const lk_vec3 ray = lk_unit(lk_vec(x, y, view.stage->focal));
    const lk_vec3 scatter = lk_vec(lk_word_fraction(sun_x) - 0.5f, lk_word_fraction(sun_y) - 0.5f,
                                   lk_word_fraction(sun_z) - 0.5f);
    int solid;
    float distance;
    const lk_vec3 light = lk_trace_ray(args, &view, ray, scatter, &solid, &distance);
    const float shoulder = view.stage->shoulder;
    const lk_scene_sample sample = {lk_vec(lk_finish_channel(light.x, args->ldr, shoulder),
                                           lk_finish_channel(light.y, args->ldr, shoulder),
                                           lk_finish_channel(light.z, args->ldr, shoulder)),
                                    lk_scaled(distance, ray), view.stage, &view.poses[solid]};
    return sample;
}

LK_INLINE void lk_store_color(uint16_t *pixel, lk_vec3 color) {
    pixel[0] = lk_float_to_half(color.x);
    pixel[1] = lk_float_to_half(color.y);
    pixel[2] = lk_float_to_half(color.z);
}

/* Noise of zero mean, which keeps a display-referred value within [0, 1]. */
LK_INLINE float lk_with_noise(float value, float noise, bool ldr) {
    return value + noise * (ldr ? lk_smaller(value, 1.0f - value) : value);
}

LK_INLINE float lk_change_along(const float row[4], lk_vec3 point) {
    return lk_dot(lk_vec(row[0], row[1], row[2]), point) + row[3];
}

LK_INLINE void lk_trace_input_pixel(const lk_trace_args *args, int item, lk_share share) {
    (void)share;
    const lk_traced_pixel pixel = lk_pixel_of_item(item, args->render_size);
    if (!pixel.exists) {
        return;
    }
    const uint32_t key = lk_random_bits(args->seed, item);
    const float *jitter = &args->jitter[2 * pixel.frame];
    const lk_scene_sample sample = lk_sample_scene(
        args, pixel.frame, (float)pixel.x + 0.5f - jitter[0], (float)pixel.y + 0.5f - jitter[1],
        lk_random_bits(key, 0), lk_random_bits(key, 1), lk_random_bits(key, 2));
    const float noise = sample.stage->noise * (2.0f * lk_random_uniform(key, 3) - 1.0f);
    lk_store_color(&args->color[3 * pixel.offset],
                   lk_vec(lk_with_noise(sample.color.x, noise, args->ldr),
                          lk_with_noise(sample.color.y, noise, args->ldr),
                          lk_with_noise(sample.color.z, noise, args->ldr)));
    const lk_vec3 p = sample.point;
    args->depth[pixel.offset] = p.z;

    /* Differences, not two projections, so that what stands still moves by exactly 0. A point that
       was behind the camera is sent far outside the frame. */
    const float receded = lk_change_along(sample.pose->change[2], p);
    const float scale = sample.stage->focal / lk_larger(p.z + receded, 1e-3f * p.z);
    LK_UNROLL
    for (int axis = 0; axis < 2; axis++) {
        const float shift = lk_change_along(sample.pose->change[axis], p);
        const float motion = scale * (shift - (axis ? p.y : p.x) / p.z * receded);
        args->motion[2 * pixel.offset + axis] =
            lk_float_to_half(lk_clamp(motion, -LK_HALF_MAX, LK_HALF_MAX));
    }
}

/* Samples lie on a lattice: even steps along x, and irrational ones, in 32-bit fixed point, along y
   (the golden ratio) and over the sun (the square roots of 2, 3 and 7). */
LK_INLINE void lk_trace_truth_pixel(const lk_trace_args *args, int item, lk_share share) {
    (void)share;
    const lk_traced_pixel pixel = lk_pixel_of_item(item, args->output_size);
    if (!pixel.exists) {
        return;
    }
    const uint32_t key = lk_cell_bits(args->seed, pixel.x, pixel.y), shift = lk_mix(key);
    const float width = (float)args->render_size[0] / (float)args->output_size[0];
    const float height = (float)args->render_size[1] / (float)args->output_size[1];
    const float weight = 1.0f / (float)args->samples;
    lk_vec3 sum = lk_vec(0.0f, 0.0f, 0.0f);
    for (uint32_t i = 0; i < (uint32_t)args->samples; i++) {
        const float x = (float)pixel.x + ((float)i + lk_word_fraction(key)) * weight;
        const float y = (float)pixel.y + lk_word_fraction(shift + i * 0x9e3779b9u);
        const lk_scene_sample sample =
            lk_sample_scene(args, pixel.frame, x * width, y * height, (key << 16) + i * 0x6a09e668u,
                            (shift << 16) + i * 0xbb67ae86u, (key ^ shift) + i * 0xa54ff53au);
        sum = lk_add_scaled(sum, 1.0f, sample.color);
    }
    lk_store_color(&args->truth[3 * pixel.offset], lk_scaled(weight, sum));
}

// NOLINTBEGIN(misc-definitions-in-headers): each build includes this once
LK_ITEM_KERNEL(lk_trace_inputs, lk_trace_args, lk_trace_input_pixel, 1, 1024)
LK_ITEM_KERNEL(lk_trace_truth, lk_trace_args, lk_trace_truth_pixel, 1, 64)
// NOLINTEND(misc-definitions-in-headers)

#endif
