/* Prepare and warp on the CPU. A task is a row, and a vector holds one pixel's channels. Each task
   copies the arguments, so that no store can alias them. */
#include "upscaler/resampling.h"

/* Of the 6x6 pixels from (left, top). `inside` is a compile-time constant. */
LK_INLINE lk_texel spline(const lk_upscale_args *args, int left, int top, const float *across,
                          const float *down, bool inside) {
    const int width = args->output_size[0], height = args->output_size[1];
    lk_texel sum = {{0}};
    LK_UNROLL
    for (int j = 0; j < 6; j++) {
        const int y = inside ? top + j : lk_clamp_index(top + j, height);
        const uint64_t *row = &args->buffers.history[y * width + (inside ? left : 0)];
        lk_texel line = {{0}};
        LK_UNROLL
        for (int i = 0; i < 6; i++) {
            const uint64_t halves = row[inside ? i : lk_clamp_index(left + i, width)];
            line = lk_add_texel(line, across[i], lk_unpack_texel(halves, 4));
        }
        sum = lk_add_texel(sum, down[j], line);
    }
    return sum;
}

/* The history `motion` away from an output pixel, or else the render pixel `nearest`. */
LK_INLINE lk_texel fetch(const lk_upscale_args *args, int x, int y, lk_texel motion, int nearest,
                         float *weight) {
    const lk_clock *clock = args->buffers.clock;
    const int width = args->output_size[0], height = args->output_size[1];
    *weight = 0.0f;
    if (clock->reset || !lk_is_on_screen(args, x, motion.v[0], 0) ||
        !lk_is_on_screen(args, y, motion.v[1], 1)) {
        return lk_unpack_texel(args->buffers.cpu.samples[nearest], 4);
    }
    lk_footprint at;
    const int left = x + lk_floor(motion.v[0], &at.x.weight) - 2;
    const int top = y + lk_floor(motion.v[1], &at.y.weight) - 2;
    at.x.first = lk_max(left + 2, 0);
    at.y.first = lk_max(top + 2, 0);
    at.x.second = lk_min(left + 3, width - 1);
    at.y.second = lk_min(top + 3, height - 1);
    LK_UNROLL
    for (int corner = 0; corner < 4; corner++) {
        const int pixel = lk_corner_y(at, corner) * width + lk_corner_x(at, corner);
        *weight += lk_corner_weight(at, corner) * lk_half_to_float(args->buffers.weight[pixel]);
    }

    float across[6], down[6];
    lk_spline_weights(at.x.weight, across);
    lk_spline_weights(at.y.weight, down);
    const bool inside = left >= 0 && top >= 0 && left + 6 <= width && top + 6 <= height;
    lk_texel color = inside ? spline(args, left, top, across, down, true)
                            : spline(args, left, top, across, down, false);
    for (int c = 0; c < 3; c++) {
        color.v[c] = lk_clamp(color.v[c], 0.0f, 1.0f);
    }
    for (int c = 0; c < 3 && clock->inverse_ratio != 1.0f; c++) {
        color.v[c] = lk_expose_anew(color.v[c], clock->inverse_ratio);
    }
    return color;
}

/* Brings the history to an output pixel. At a silhouette, the first guide weighs the motion of the
   nearest surface against the pixel's own. */
LK_INLINE void warp_pixel(const lk_upscale_args *args, int x, int y) {
    const float *jitter = args->buffers.clock->jitter;
    const int column = lk_nearest_sample(args, jitter[0], x, 0).pixel,
              row = lk_nearest_sample(args, jitter[1], y, 1).pixel;
    const int nearest = row * args->size[0] + column;
    const lk_texel own = lk_unpack_texel(lk_candidate_of(args, LK_CENTRE, nearest), 2);
    const lk_texel front = lk_unpack_texel(lk_candidate_of(args, LK_NEAREST, nearest), 2);
    float weight;
    lk_texel color = fetch(args, x, y, own, nearest, &weight);
    if (lk_is_silhouette(own, front)) {
        const float share = lk_front_share(args, column, row);
        float other_weight;
        const lk_texel other = fetch(args, x, y, front, nearest, &other_weight);
        for (int c = 0; c < 4; c++) {
            color.v[c] = lk_lerp(color.v[c], other.v[c], share);
        }
        weight = lk_lerp(weight, other_weight, share);
    }
    const int pixel = y * args->output_size[0] + x;
    args->buffers.cpu.warped[pixel] = lk_pack_texel(color);
    args->buffers.warped_weight[pixel] = lk_float_to_half(weight);
}

/* A sample less the warped history at its place, with the feature of that in the fourth channel. */
LK_INLINE void compare_pixel(const lk_upscale_args *args, int x, int y) {
    const lk_upscaler_buffers *buffers = &args->buffers;
    const int pixel = y * args->size[0] + x;
    const float *jitter = args->buffers.clock->jitter;
    const lk_footprint footprint = {lk_taps_around(args, jitter[0], x, 0),
                                    lk_taps_around(args, jitter[1], y, 1)};
    const lk_image warped = {buffers->cpu.warped, LK_FLOAT16, 4 * args->output_size[0], 4, 1};
    const lk_texel sample = lk_unpack_texel(buffers->cpu.samples[pixel], 4);
    lk_texel residual = lk_add_texel(sample, -1.0f, lk_bilinear(&warped, footprint, 4, true));
    residual.v[3] = lk_squash(lk_luma(residual.v, args->ldr));
    buffers->cpu.residuals[pixel] = lk_pack_texel(residual);
}

static void prepare_row(const void *context, int y) {
    const lk_upscale_args args = *(const lk_upscale_args *)context;
    for (int x = 0; x < args.size[0]; x++) {
        lk_prepare_pixel(&args, x, y);
    }
}

static void sample_row(const void *context, int y) {
    const lk_upscale_args args = *(const lk_upscale_args *)context;
    for (int x = 0; x < args.size[0]; x++) {
        args.buffers.cpu.samples[y * args.size[0] + x] = lk_pack_texel(
            lk_sample_of(lk_color_at(&args, x, y, false), args.buffers.clock->exposure, args.ldr));
    }
}

static void warp_row(const void *context, int y) {
    const lk_upscale_args args = *(const lk_upscale_args *)context;
    for (int x = 0; x < args.output_size[0]; x++) {
        warp_pixel(&args, x, y);
    }
}

static void compare_row(const void *context, int y) {
    const lk_upscale_args args = *(const lk_upscale_args *)context;
    for (int x = 0; x < args.size[0]; x++) {
        compare_pixel(&args, x, y);
    }
}

lk_status LK_CPU_BUILD(lk_upscaler_prepare)(const lk_upscale_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->size[1], prepare_row, args);
    return LK_OK;
}

lk_status LK_CPU_BUILD(lk_upscaler_warp)(const lk_upscale_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->size[1], sample_row, args);
    lk_parallel_for(args->output_size[1], warp_row, args);
    lk_parallel_for(args->size[1], compare_row, args);
    return LK_OK;
}
