/* The colour that one of the tracer's rays sees. */
#ifndef LK_UPSCALER_TRACER_SHADING_H
#define LK_UPSCALER_TRACER_SHADING_H

#include "upscaler/tracer_shapes.h"

/* One viewport's scene in one frame. */
typedef struct {
    const lk_scene_stage *stage;
    const lk_scene_object *objects;
    const lk_scene_pose *poses;
    int solids, count; /* within the tables */
} lk_scene_view;

typedef struct {
    lk_vec3 albedo, emitted;
    lk_vec3 normal; /* toward the eye */
    lk_uv uv;
} lk_surface;

/* The area that an output pixel covers around a hit, in surface coordinates. */
LK_INLINE float lk_pixel_area(const lk_trace_args *args, const lk_scene_view *view, int index,
                              lk_vec3 ray, lk_vec3 normal, float distance) {
    const lk_scene_pose *pose = &view->poses[index];
    const lk_vec3 extent = view->objects[index].extent;
    const float slant = lk_inverse(lk_larger(-lk_dot(normal, ray), 1e-4f));
    const lk_vec3 right = lk_add_scaled(lk_vec(1.0f, 0.0f, 0.0f), normal.x * slant, ray);
    const lk_vec3 down = lk_add_scaled(lk_vec(0.0f, 1.0f, 0.0f), normal.y * slant, ray);
    const lk_vec3 a = lk_product(lk_to_local(pose, right), extent);
    const lk_vec3 b = lk_product(lk_to_local(pose, down), extent);
    const float pixel = distance * ray.z * (float)args->render_size[0] *
                        lk_inverse(view->stage->focal * (float)args->output_size[0]);
    return pixel * pixel * lk_sqrt(lk_dot(a, a) * lk_dot(b, b));
}

LK_INLINE lk_surface lk_surface_at(const lk_trace_args *args, const lk_scene_view *view, int index,
                                   lk_vec3 ray, lk_shape_hit hit) {
    const lk_scene_object *object = &view->objects[index];
    const lk_scene_pose *pose = &view->poses[index];
    lk_surface surface;
    lk_vec3 local;
    const lk_uv fixed = lk_unwrap(object, hit.local, &local);
    surface.uv = lk_uv_at(fixed.u + pose->scroll[0], fixed.v + pose->scroll[1]);
    lk_vec3 normal = lk_scaled(local.x, pose->to_local[0]);
    normal = lk_add_scaled(normal, local.y, pose->to_local[1]);
    normal = lk_unit(lk_add_scaled(normal, local.z, pose->to_local[2]));
    surface.normal = lk_scaled(lk_dot(normal, ray) > 0.0f ? -1.0f : 1.0f, normal);

    float shade;
    const float ink = lk_pattern_ink(&object->pattern, surface.uv, &shade);
    surface.albedo = lk_between(lk_between(object->paper, object->tint, shade), object->ink, ink);
    surface.emitted = lk_scaled(ink * pose->glow, object->emission);
    if (object->filter != LK_FILTER_NONE) {
        const float footprint = lk_pixel_area(args, view, index, ray, surface.normal, hit.distance);
        const lk_vec3 texel = lk_object_texel(args, object, surface.uv, footprint);
        const lk_vec3 factor = lk_add_scaled(lk_product(object->tile_gain, texel),
                                             object->tile_floor, lk_vec(1.0f, 1.0f, 1.0f));
        surface.albedo = lk_product(surface.albedo, factor);
    }
    return surface;
}

/* Shapes are convex, so the one that the ray leaves is skipped, and needs no bias. */
LK_INLINE bool lk_is_shadowed(const lk_scene_view *view, int index, lk_vec3 point,
                              lk_vec3 scatter) {
    const lk_scene_stage *stage = view->stage;
    if (lk_dot(stage->to_caster, stage->to_caster) == 0.0f) {
        return false;
    }
    const lk_vec3 ray = lk_unit(lk_add_scaled(stage->to_caster, stage->penumbra, scatter));
    bool shadowed = false;
    for (int i = LK_FIRST_PROP; i < view->solids && !shadowed; i++) {
        shadowed =
            i != index &&
            lk_meet_object(&view->objects[i], &view->poses[i], point, ray, INFINITY).distance <
                INFINITY;
    }
    return shadowed;
}

/* The light that a surface reflects. `scatter`, within ±0.5, picks a point of the sun. */
LK_INLINE lk_vec3 lk_reflected(const lk_trace_args *args, const lk_scene_view *view, int index,
                               lk_vec3 ray, lk_vec3 point, lk_surface surface, lk_vec3 scatter) {
    const lk_scene_stage *stage = view->stage;
    const lk_scene_object *object = &view->objects[index];
    lk_vec3 normal = surface.normal;
    if (object->bump > 0.0f) {
        const lk_vec3 noise = lk_value_noise(object->pattern.seed, surface.uv.u * object->bump_rate,
                                             surface.uv.v * object->bump_rate);
        const lk_vec3 tilt = lk_add_scaled(noise, -0.5f, lk_vec(1.0f, 1.0f, 1.0f));
        normal = lk_unit(lk_add_scaled(normal, object->bump, tilt));
    }
    float sunlit = lk_larger(lk_dot(normal, stage->to_sun), 0.0f);
    if (sunlit > 0.0f && lk_is_shadowed(view, index, point, scatter)) {
        sunlit = 0.0f;
    }
    lk_vec3 to_lamp = lk_add_scaled(stage->lamp_center, -1.0f, point);
    to_lamp.z *= 0.1f; /* scenes are far deeper than they are wide */
    const float beam = lk_larger(1.0f - lk_dot(to_lamp, to_lamp) * stage->lamp_falloff, 0.0f);
    lk_vec3 light = lk_scaled(1.0f + 0.6f * lk_dot(normal, stage->up), stage->ambient);
    light = lk_add_scaled(lk_add_scaled(light, sunlit, stage->sun), beam * beam, stage->lamp);

    lk_vec3 color = lk_product(surface.albedo, light);
    const lk_vec3 bounced = lk_add_scaled(ray, -2.0f * lk_dot(ray, normal), normal);
    if (object->mirror > 0.0f) {
        const lk_vec3 world = lk_to_local(&view->poses[LK_SKY_OBJECT], bounced);
        const lk_uv at =
            lk_uv_at(world.x * (LK_ATLAS_SIDE / 4.0f), world.y * (LK_ATLAS_SIDE / 4.0f));
        const lk_vec3 seen = lk_tile_bilinear(lk_atlas_tile(args, stage->mirrored_tile), 0, at);
        const lk_vec3 daylight = lk_add_scaled(stage->ambient, 1.0f, stage->sun);
        color = lk_between(color, lk_product(seen, daylight), object->mirror);
    }
    const float miss = lk_smaller(lk_dot(bounced, stage->to_sun) - 1.0f, 0.0f);
    const float highlight = object->specular * lk_exp2(object->shininess * miss);
    return lk_add_scaled(color, sunlit * highlight, stage->sun);
}

/* The colour along a unit ray from the eye, and which solid it meets at what distance. */
LK_INLINE lk_vec3 lk_trace_ray(const lk_trace_args *args, const lk_scene_view *view, lk_vec3 ray,
                               lk_vec3 scatter, int *solid, float *distance) {
    const lk_scene_stage *stage = view->stage;
    const lk_vec3 eye = lk_vec(0.0f, 0.0f, 0.0f);
    const float sky_distance = stage->sky_depth * lk_inverse(ray.z);
    lk_shape_hit nearest = {sky_distance, lk_to_local(&view->poses[LK_SKY_OBJECT], ray)};
    int index = LK_SKY_OBJECT;
    for (int i = LK_GROUND_OBJECT; i < view->solids; i++) {
        const lk_shape_hit hit =
            lk_meet_object(&view->objects[i], &view->poses[i], eye, ray, nearest.distance);
        if (hit.distance < INFINITY) {
            nearest = hit;
            index = i;
        }
    }
    *solid = index;
    *distance = nearest.distance;
    const lk_vec3 point = lk_scaled(nearest.distance, ray);
    const bool sky = index == LK_SKY_OBJECT;
    nearest.distance = sky ? 1.0f : nearest.distance; /* the sky is painted on a unit sphere */
    const lk_surface surface = lk_surface_at(args, view, index, ray, nearest);
    lk_vec3 color = view->objects[index].lit
                        ? lk_reflected(args, view, index, ray, point, surface, scatter)
                        : surface.albedo;
    color = lk_add_scaled(color, 1.0f, surface.emitted);
    color = lk_between(stage->haze, color, sky ? 1.0f : lk_exp2(-*distance * stage->haze_density));

    for (int i = view->solids; i < view->count; i++) {
        const lk_scene_object *sprite = &view->objects[i];
        const lk_shape_hit hit = lk_meet_object(sprite, &view->poses[i], eye, ray, *distance);
        if (hit.distance < INFINITY) {
            const lk_surface paint = lk_surface_at(args, view, i, ray, hit);
            const float rim = hit.local.x * hit.local.x + hit.local.y * hit.local.y;
            const float fade = lk_larger(1.0f - sprite->feather * rim, 0.0f);
            const float alpha = sprite->opacity * view->poses[i].glow * fade * fade;
            color = lk_between(color, lk_add_scaled(paint.albedo, 1.0f, paint.emitted), alpha);
        }
    }
    return color;
}

#endif
