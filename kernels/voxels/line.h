/* Rays before they meet a grid: out of a camera, and into the NDC of a forward-facing scene. */
#ifndef LK_VOXELS_LINE_H
#define LK_VOXELS_LINE_H

#include "voxels/voxels.h"

typedef struct {
    float origin[3], direction[3]; /* of any length */
} lk_line;

LK_INLINE float lk_dot3(const float a[3], const float b[3]) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

LK_INLINE float lk_norm(const float v[3]) {
    /* Scaled by a power of two, so that the squares neither overflow nor vanish. */
    const float largest = lk_larger(fabsf(v[0]), lk_larger(fabsf(v[1]), fabsf(v[2])));
    const float scale = largest > 0x1p40f ? 0x1p-80f : largest < 0x1p-40f ? 0x1p100f : 1.0f;
    const float x = scale * v[0], y = scale * v[1], z = scale * v[2];
    return sqrtf(x * x + y * y + z * z) / scale;
}

LK_INLINE lk_line lk_listed_line(const lk_rays_args *args, int64_t index) {
    lk_line line;
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        line.origin[a] = args->origins[3 * index + a];
        line.direction[a] = args->directions[3 * index + a];
    }
    return line;
}

LK_INLINE lk_line lk_pixel_line(const lk_view *view, int column, int row) {
    const lk_camera *camera = &view->camera;
    const lk_vec3 local =
        lk_through_lens(&view->lens, ((float)column + 0.5f - camera->cx) / camera->fx,
                        ((float)row + 0.5f - camera->cy) / camera->fy);
    lk_line line;
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        const float across = camera->pose[a][0] * local.x + camera->pose[a][1] * local.y;
        line.origin[a] = camera->pose[a][3] + (view->orthographic ? across : 0.0f);
        line.direction[a] = camera->pose[a][2] * local.z + (view->orthographic ? 0.0f : across);
    }
    if (view->ndc[0] > 0.0f) {
        const float slide = (1.0f - line.origin[2]) / line.direction[2];
        LK_UNROLL
        for (int a = 0; a < 2; a++) {
            const float on_plane = lk_fma(slide, line.direction[a], line.origin[a]);
            line.origin[a] = view->ndc[a] * on_plane;
            line.direction[a] = view->ndc[a] * (line.direction[a] / line.direction[2] - on_plane);
        }
        line.origin[2] = -1.0f;
        line.direction[2] = 2.0f;
    }
    return line;
}

/* Frames */

LK_INLINE void lk_place_point(const lk_placement *frame, const float point[3], float placed[3]) {
    const float offset[3] = {point[0] - frame->origin[0], point[1] - frame->origin[1],
                             point[2] - frame->origin[2]};
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        placed[a] = lk_dot3(frame->inverse[a], offset);
    }
}

/* The result's direction is the step for one world unit. */
LK_INLINE lk_line lk_place_line(const lk_placement *frame, const lk_line *line) {
    const float norm = lk_norm(line->direction);
    const float unit[3] = {line->direction[0] / norm, line->direction[1] / norm,
                           line->direction[2] / norm};
    lk_line placed;
    lk_place_point(frame, line->origin, placed.origin);
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        placed.direction[a] = lk_dot3(frame->inverse[a], unit);
    }
    return placed;
}

LK_INLINE void lk_place_point_backward(const lk_placement *frame, const float from[3],
                                       float to[3]) {
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        to[a] = frame->inverse[0][a] * from[0] + frame->inverse[1][a] * from[1] +
                frame->inverse[2][a] * from[2];
    }
}

/* Turns the gradient of a vector's unit form into that of the vector. */
LK_INLINE void lk_normalize_backward(const float vector[3], float gradient[3]) {
    const float norm = lk_norm(vector);
    const float unit[3] = {vector[0] / norm, vector[1] / norm, vector[2] / norm};
    const float along = lk_dot3(gradient, unit);
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        gradient[a] = (gradient[a] - along * unit[a]) / norm;
    }
}

LK_INLINE lk_line lk_place_line_backward(const lk_placement *frame, const lk_line *line,
                                         const lk_line *from) {
    lk_line to;
    lk_place_point_backward(frame, from->origin, to.origin);
    lk_place_point_backward(frame, from->direction, to.direction);
    lk_normalize_backward(line->direction, to.direction);
    return to;
}

#endif
