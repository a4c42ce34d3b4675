/* The kernels of motion.h. Only motion.cu and motion_cpu.c include it. */
#include "upscaler/motion.h"

/* Fainter surfaces do not show, and dividing by their alpha would magnify its rounding. */
#define LK_LEAST_ALPHA (1.0f / 256)

LK_INLINE void lk_store_motion(const lk_image *out, int x, int y, int axis, float value) {
    const float bounded = lk_clamp_keeping_nan(value, -LK_HALF_MAX, LK_HALF_MAX);
    lk_store_sample(out->data, out->dtype, lk_image_offset(out, x, y, axis),
                    lk_float_to_sample(out->dtype, bounded));
}

LK_INLINE float lk_apply_row(const float row[4], float x, float y, float q) {
    return row[0] * x + row[1] * y + row[2] + row[3] * q;
}

LK_INLINE float lk_depth_to_q(const lk_motion_from_depth_args *args, float x, float y,
                              float depth) {
    if (args->kind == LK_DEPTH_BUFFER) {
        return args->q_at_origin + args->slope * (depth - args->origin);
    }
    if (args->orthographic) {
        return depth;
    }
    const float a = (x - args->cx) / args->fx, b = (y - args->cy) / args->fy;
    return (args->kind == LK_DEPTH_DISTANCE ? sqrtf(a * a + b * b + 1.0f) : 1.0f) / depth;
}

LK_INLINE void lk_motion_from_depth_item(const lk_motion_from_depth_args *args, int index,
                                         lk_share share) {
    (void)share;
    const int column = index % args->width, row = index / args->width;
    const float x = (float)column + 0.5f - args->jitter_x, y = (float)row + 0.5f - args->jitter_y;
    const float alpha = args->alpha.data ? lk_image_read(&args->alpha, column, row, 0) : 1.0f;
    const float depth = lk_image_read(&args->depth, column, row, 0) / alpha;
    const bool sky = !(alpha >= LK_LEAST_ALPHA && depth > args->least && depth < args->most);
    const float q = sky ? 0.0f : lk_depth_to_q(args, x, y, depth);

    const lk_reprojection *previous = &args->previous;
    const float excess = lk_apply_row(previous->w, x, y, q), w = 1.0f + excess;
    const bool seen = w > 0.0f && lk_apply_row(previous->z, x, y, q) >= 0.0f;
    const bool still = sky && args->orthographic; /* parallel rays all meet one point of the sky */
    const float reach_x = 2.0f * (float)args->width, reach_y = 2.0f * (float)args->height;
    const float dx = seen ? (lk_apply_row(previous->x, x, y, q) - x * excess) / w : -reach_x;
    const float dy = seen ? (lk_apply_row(previous->y, x, y, q) - y * excess) / w : -reach_y;
    lk_store_motion(&args->out, column, row, 0, still ? 0.0f : lk_clamp(dx, -reach_x, reach_x));
    lk_store_motion(&args->out, column, row, 1, still ? 0.0f : lk_clamp(dy, -reach_y, reach_y));
}

LK_INLINE void lk_convert_motion_item(const lk_convert_motion_args *args, int index,
                                      lk_share share) {
    (void)share;
    const int column = index % args->width, row = index / args->width;
    const float dx = lk_image_read(&args->motion, column, row, 0);
    const float dy = lk_image_read(&args->motion, column, row, 1);
    lk_store_motion(&args->out, column, row, 0, dx * args->scale_x + args->offset_x);
    lk_store_motion(&args->out, column, row, 1, dy * args->scale_y + args->offset_y);
}

// NOLINTBEGIN(misc-definitions-in-headers): each build includes this once
LK_ITEM_KERNEL(lk_motion_from_depth, lk_motion_from_depth_args, lk_motion_from_depth_item, 1, 8192)
LK_ITEM_KERNEL(lk_convert_motion, lk_convert_motion_args, lk_convert_motion_item, 1, 8192)
// NOLINTEND(misc-definitions-in-headers)
