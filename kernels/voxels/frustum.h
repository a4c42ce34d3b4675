/* A forward-facing grid in the world: points and rays go into its NDC, and depth comes back. */
#ifndef LK_VOXELS_FRUSTUM_H
#define LK_VOXELS_FRUSTUM_H

#include "voxels/line.h"

#define LK_NEAREST_POINT 1e-6f    /* in the frame's z */
#define LK_FARTHEST_SHARE 0.9999f /* of a ray's way to infinity */

LK_INLINE bool lk_faces_forward(const lk_grid *grid) {
    return grid->frustum.ndc[0] > 0.0f;
}

/* Of a point in the frame's coordinates. */
LK_INLINE void lk_project(const lk_frustum *frustum, const float point[3], float ndc[3]) {
    const float z = lk_clamp_keeping_nan(point[2], LK_NEAREST_POINT, INFINITY);
    ndc[0] = frustum->ndc[0] * point[0] / z;
    ndc[1] = frustum->ndc[1] * point[1] / z;
    ndc[2] = 1.0f - 2.0f / z;
}

LK_INLINE void lk_project_backward(const lk_frustum *frustum, const float point[3],
                                   const float from[3], float to[3]) {
    const float z = lk_larger(point[2], LK_NEAREST_POINT);
    to[0] = frustum->ndc[0] * from[0] / z;
    to[1] = frustum->ndc[1] * from[1] / z;
    to[2] = point[2] < z ? 0.0f : (2.0f * from[2] / z - to[0] * point[0] - to[1] * point[1]) / z;
}

/* The point a share u along `line` is `near` + `reach` u / (1 - u) along the world's ray. */
typedef struct {
    lk_line line;   /* from the near plane to infinity; with no direction if it points away */
    lk_line placed; /* the same, in the frame's coordinates */
    float near, reach;
    bool clipped; /* it starts at near_clip, which is past that plane */
} lk_projected;

LK_INLINE lk_projected lk_project_line(const lk_frustum *frustum, float near_clip,
                                       const lk_line *line) {
    lk_projected ray;
    ray.placed = lk_place_line(&frustum->frame, line);
    float *start = ray.placed.origin;
    const float *step = ray.placed.direction;
    const float to_plane = (1.0f - start[2]) / step[2];
    ray.clipped = to_plane < near_clip;
    ray.near = ray.clipped ? near_clip : to_plane;
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        start[a] = a == 2 && !ray.clipped ? 1.0f : lk_fma(ray.near, step[a], start[a]);
    }
    ray.reach = start[2] / step[2];
    lk_project(frustum, start, ray.line.origin);
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        const float far = a == 2 ? 1.0f : frustum->ndc[a] * step[a] / step[2];
        ray.line.direction[a] = step[2] > 0.0f ? far - ray.line.origin[a] : 0.0f;
    }
    return ray;
}

/* The mean of a ray's depths is taken in NDC, where a sample at infinity does not swamp it. */
LK_INLINE float lk_world_depth(const lk_projected *ray, float depth, float alpha) {
    const float share =
        lk_clamp(depth / (alpha * lk_norm(ray->line.direction)), 0.0f, LK_FARTHEST_SHARE);
    return alpha > 0.0f ? alpha * (ray->near + ray->reach * share / (1.0f - share)) : 0.0f;
}

/* What lk_world_depth took, and its derivatives. */
typedef struct {
    float depth;
    float by_depth, by_alpha, by_near, by_reach, by_length;
} lk_depth_slopes;

LK_INLINE lk_depth_slopes lk_world_depth_slopes(const lk_projected *ray, float result,
                                                float alpha) {
    lk_depth_slopes slopes = {0.0f};
    if (alpha > 0.0f) {
        const float length = lk_norm(ray->line.direction), beyond = result / alpha - ray->near;
        const float odds = beyond / ray->reach, share = odds / (1.0f + odds);
        const bool clamped = share > LK_FARTHEST_SHARE - 1e-6f;
        const float by_share = clamped ? 0.0f : ray->reach * (1.0f + odds) * (1.0f + odds);
        slopes.depth = share * alpha * length;
        slopes.by_depth = by_share / length;
        slopes.by_alpha = result / alpha - share * by_share;
        slopes.by_near = alpha;
        slopes.by_reach = alpha * odds;
        slopes.by_length = -alpha * share * by_share / length;
    }
    return slopes;
}

/* The gradient of the world's `line`, from those of ray->line and of the world's depth. */
LK_INLINE lk_line lk_project_line_backward(const lk_frustum *frustum, const lk_line *line,
                                           const lk_projected *ray, const lk_line *from,
                                           const lk_depth_slopes *slopes, float from_depth) {
    const float *step = ray->placed.direction;
    const float stretch = from_depth * slopes->by_length / lk_norm(ray->line.direction);
    float to_far[3], to_start[3];
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        to_far[a] = from->direction[a] + stretch * ray->line.direction[a];
        to_start[a] = from->origin[a] - to_far[a];
    }
    lk_line to;
    lk_project_backward(frustum, ray->placed.origin, to_start, to.origin);
    const float to_reach = from_depth * slopes->by_reach;
    to.origin[2] += to_reach / step[2];
    to.direction[0] = frustum->ndc[0] * to_far[0] / step[2];
    to.direction[1] = frustum->ndc[1] * to_far[1] / step[2];
    to.direction[2] =
        -(to.direction[0] * step[0] + to.direction[1] * step[1] + to_reach * ray->reach) / step[2];
    if (!ray->clipped) {
        to.origin[2] -= (from_depth * slopes->by_near + lk_dot3(to.origin, step)) / step[2];
    }
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        to.direction[a] += ray->near * to.origin[a];
    }
    return lk_place_line_backward(&frustum->frame, line, &to);
}

#endif
