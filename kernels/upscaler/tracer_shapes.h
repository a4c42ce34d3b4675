/* Where the tracer's rays meet its shapes. */
#ifndef LK_UPSCALER_TRACER_SHAPES_H
#define LK_UPSCALER_TRACER_SHAPES_H

#include "upscaler/tracer_paint.h"

typedef struct {
    float distance; /* infinite for a miss */
    lk_vec3 local;  /* in the object's space */
} lk_shape_hit;

/* The part of a ray that lies inside a convex shape; empty unless enter < leave. */
typedef struct {
    float enter, leave;
} lk_chord;

LK_INLINE lk_vec3 lk_unit(lk_vec3 a) {
    return lk_scaled(lk_inverse_sqrt(lk_dot(a, a) + 1e-30f), a);
}

LK_INLINE lk_vec3 lk_to_local(const lk_scene_pose *pose, lk_vec3 vector) {
    return lk_vec(lk_dot(pose->to_local[0], vector), lk_dot(pose->to_local[1], vector),
                  lk_dot(pose->to_local[2], vector));
}

/* Keeps the part where |start + t * step| < 1. */
LK_INLINE lk_chord lk_within_slab(lk_chord chord, float start, float step) {
    const float rate = lk_inverse(fabsf(step) < 1e-12f ? 1e-12f : step);
    const float first = (-1.0f - start) * rate, second = (1.0f - start) * rate;
    chord.enter = lk_larger(chord.enter, lk_smaller(first, second));
    chord.leave = lk_smaller(chord.leave, lk_larger(first, second));
    return chord;
}

/* It works from the nearest approach, as the usual discriminant cancels for thin shapes. */
LK_INLINE lk_chord lk_within_ball(lk_vec3 start, lk_vec3 step) {
    const float rate = lk_inverse(lk_dot(step, step) + 1e-24f);
    const float middle = -lk_dot(start, step) * rate;
    const lk_vec3 nearest = lk_add_scaled(start, middle, step);
    const float half = lk_sqrt(lk_larger(1.0f - lk_dot(nearest, nearest), 0.0f) * rate);
    const lk_chord chord = {middle - half, middle + half};
    return chord;
}

LK_INLINE float lk_enter_solid(int32_t shape, lk_vec3 start, lk_vec3 step) {
    lk_chord chord = {-INFINITY, INFINITY};
    if (shape == LK_SHAPE_ELLIPSOID) {
        chord = lk_within_ball(start, step);
    } else if (shape == LK_SHAPE_CYLINDER) {
        chord = lk_within_ball(lk_vec(start.x, 0.0f, start.z), lk_vec(step.x, 0.0f, step.z));
        chord = lk_within_slab(chord, start.y, step.y);
    } else if (shape == LK_SHAPE_BOX) {
        chord = lk_within_slab(chord, start.x, step.x);
        chord = lk_within_slab(chord, start.y, step.y);
        chord = lk_within_slab(chord, start.z, step.z);
    } else {
        LK_UNROLL
        for (int face = 0; face < 4; face++) {
            const lk_vec3 axis = lk_vec(1.0f, face & 1 ? 1.0f : -1.0f, face & 2 ? 1.0f : -1.0f);
            chord = lk_within_slab(chord, lk_dot(axis, start), lk_dot(axis, step));
        }
    }
    return chord.enter < chord.leave ? chord.enter : INFINITY;
}

LK_INLINE bool lk_flat_covers(const lk_scene_object *object, float x, float y) {
    const int32_t shape = object->shape;
    const float reach = shape == LK_SHAPE_QUAD       ? lk_larger(fabsf(x), fabsf(y))
                        : shape == LK_SHAPE_DISC     ? x * x + y * y
                        : shape == LK_SHAPE_TRIANGLE ? lk_larger(2.0f * fabsf(x) - y, y)
                                                     : 0.0f;
    if (reach >= 1.0f || object->cutout.kind == LK_PATTERN_NONE) {
        return reach < 1.0f;
    }
    float shade;
    const lk_uv surface = lk_uv_at(x * object->extent.x, y * object->extent.y);
    return lk_pattern_ink(&object->cutout, surface, &shade) > 0.5f;
}

/* The first hit before `limit`. `direction` is a unit vector. */
LK_INLINE lk_shape_hit lk_meet_object(const lk_scene_object *object, const lk_scene_pose *pose,
                                      lk_vec3 origin, lk_vec3 direction, float limit) {
    lk_shape_hit hit = {INFINITY, {0.0f, 0.0f, 0.0f}};
    /* The ray restarts beside the centre, where float32 resolves far less than a pixel. */
    const lk_vec3 offset = lk_add_scaled(origin, -1.0f, pose->center);
    const float skipped = -lk_dot(offset, direction), radius = pose->radius;
    const lk_vec3 beside = lk_add_scaled(offset, skipped, direction);
    if (lk_dot(beside, beside) >= radius * radius || skipped < -radius ||
        skipped - radius > limit) {
        return hit;
    }
    const lk_vec3 start = lk_to_local(pose, beside), step = lk_to_local(pose, direction);
    const bool flat = object->shape >= LK_SHAPE_PLANE;
    const float rest =
        flat ? -start.z * lk_inverse(step.z) : lk_enter_solid(object->shape, start, step);
    const float distance = skipped + rest;
    if (distance > 0.0f && distance < limit) {
        hit.local = lk_add_scaled(start, rest, step);
        if (!flat || lk_flat_covers(object, hit.local.x, hit.local.y)) {
            hit.distance = distance;
        }
    }
    return hit;
}

/* The surface coordinates of a point of a shape, and its normal in the shape's space. */
LK_INLINE lk_uv lk_unwrap(const lk_scene_object *object, lk_vec3 p, lk_vec3 *normal) {
    const int32_t shape = object->shape;
    const lk_vec3 extent = object->extent, scaled = lk_product(p, extent);
    const float around = lk_radius(p.x, p.z);
    const float x = fabsf(p.x), y = fabsf(p.y), z = fabsf(p.z);
    if (shape == LK_SHAPE_SKY || shape == LK_SHAPE_ELLIPSOID ||
        (shape == LK_SHAPE_CYLINDER && around > y)) {
        const bool round = shape != LK_SHAPE_CYLINDER;
        *normal = lk_vec(p.x, round ? p.y : 0.0f, p.z);
        return lk_uv_at(lk_rough_angle(p.x, -p.z) * extent.x,
                        round ? lk_rough_angle(p.y, around) * extent.y : scaled.y);
    }
    if (shape == LK_SHAPE_CYLINDER || (shape == LK_SHAPE_BOX && y > x && y > z)) {
        *normal = lk_vec(0.0f, 1.0f, 0.0f);
        return lk_uv_at(scaled.x, scaled.z);
    }
    if (shape == LK_SHAPE_BOX && x > z) {
        *normal = lk_vec(1.0f, 0.0f, 0.0f);
        return lk_uv_at(scaled.z, scaled.y);
    }
    *normal = shape == LK_SHAPE_OCTAHEDRON
                  ? lk_vec(copysignf(1.0f, p.x), copysignf(1.0f, p.y), copysignf(1.0f, p.z))
                  : lk_vec(0.0f, 0.0f, 1.0f);
    return lk_uv_at(scaled.x, scaled.y);
}

#endif
