/* The formulas of the backward pass, for both devices: from a hit to its sphere and its camera. */
#ifndef LK_SPHERES_GRADIENT_H
#define LK_SPHERES_GRADIENT_H

#include "spheres/math.h"

/* What the backward pass needs of a pixel, besides a factor for each feature. The loss changes with
   a hit's weight by: the factors times its features, plus `depth` times its depth, plus `base`. */
typedef struct {
    float top, total, base, depth;
} lk_pixel_slope;

/* Sums over one sphere's hits, in the camera's frame. */
typedef struct {
    lk_vec3 across; /* the centre's gradient, but for its part along the aim */
    float along;    /* depth times its gradient; for an orthographic camera, the gradient alone */
    float radius, opacity;
    float a, b, aa, bb; /* gradients of the ray's a and b, and the same times a and b */
    float count;
} lk_ball_sums;

enum { LK_BALL_SUMS = sizeof(lk_ball_sums) / sizeof(float) };

/* Adds one hit, and returns the weight of the pixel's factors in the sphere's feature gradient.
   `shade` is the dot product of those factors with the features. `frozen` drops the geometry, and
   without `deep` the pixel's depth has no gradient. */
LK_INLINE float lk_add_hit_gradient(lk_ball_sums *sums, const lk_lens *lens, lk_ray ray,
                                    lk_ball ball, lk_hit hit, lk_pixel_slope pixel, float shade,
                                    bool deep, bool pulsar, bool frozen) {
    const float excess = hit.score - pixel.top, scale = lk_scale_of(lens, ball);
    const float fade = lk_exp2(-lk_larger(-excess, 0.0f) * lens->falloff.rate);
    const float strength = ball.opacity * fade, weight = strength * hit.coverage;
    /* Under the divisor's floor, weights no longer compete, and all fall as the top score rises. */
    const bool floored = !pulsar && pixel.total < LK_SPHERE_EPSILON;
    float to_weight = deep ? lk_fma(pixel.depth, hit.depth, shade) : shade;
    to_weight = floored ? to_weight : to_weight + pixel.base;
    if (pulsar) {
        to_weight *= lk_clamp(pixel.total * pixel.total * (1.0f / LK_SPHERE_EPSILON), 0.0f, 1.0f);
    }
    float to_exponent = to_weight * weight;
    if (floored & (excess == 0.0f)) {
        to_exponent = lk_fma(pixel.base, LK_SPHERE_EPSILON, to_exponent);
    }
    sums->opacity = lk_fma(to_exponent * lens->falloff.sharpness, lens->falloff.far - hit.depth,
                           lk_fma(to_weight * hit.coverage, fade, sums->opacity));
    sums->count += 1.0f;

    float to_depth = to_exponent * (-lens->falloff.sharpness * ball.opacity);
    to_depth = frozen ? 0.0f : deep ? lk_fma(weight, pixel.depth, to_depth) : to_depth;
    const bool flat =
        frozen | (!pulsar && (hit.tiny | (lens->orthographic && hit.coverage == 0.0f)));
    const float rim = flat ? 0.0f : to_weight * strength * (ball.inverse_size * ball.inverse_scale);
    const float per_chord =
        pulsar ? lk_inverse(lk_larger(hit.half_chord, LK_SPHERE_EPSILON * ball.inverse_scale))
        : hit.half_chord > 0.0f ? lk_inverse(hit.half_chord)
                                : 0.0f;
    const float chord = to_depth * per_chord;
    sums->radius =
        lk_fma(rim * hit.gap, ball.inverse_size, lk_fma(-chord, ball.size, sums->radius));

    float pull = lk_fma(-rim, lk_inverse(hit.gap), chord), to_ray = -pull;
    lk_vec3 turn = hit.offset;
    if (lens->orthographic) {
        sums->along += to_depth;
    } else {
        /* Where Pulsar floors the chord, its square is no longer the half chord's. */
        const float missing = lk_fma(-hit.chord_squared, per_chord, hit.half_chord);
        sums->along =
            lk_fma(to_depth, pulsar ? lk_fma(missing, scale, hit.depth) : hit.depth, sums->along);
        pull -= lk_fma(chord, hit.sag, to_depth);
        to_ray = -pull * scale * ray.scale;
        turn = lk_add_scaled(turn, hit.sag * ray.scale, lk_vec(ray.a, ray.b, 1.0f));
    }
    sums->across = lk_add_scaled(sums->across, pull, hit.offset);
    sums->a += to_ray * turn.x;
    sums->b += to_ray * turn.y;
    sums->aa = lk_fma(to_ray * turn.x, ray.a, sums->aa);
    sums->bb = lk_fma(to_ray * turn.y, ray.b, sums->bb);
    return pulsar ? lk_clamp(pixel.total - LK_SPHERE_EPSILON, 0.0f, weight) : weight;
}

/* The gradient of a centre in the camera's frame. */
LK_INLINE lk_vec3 lk_aim_gradient(const lk_lens *lens, lk_ball ball, const lk_ball_sums *sums) {
    if (lens->orthographic) {
        return lk_vec(sums->across.x, sums->across.y, sums->along);
    }
    const float along = lk_fma(sums->along, ball.inverse_scale, -ball.size * sums->radius);
    return lk_add_scaled(sums->across, along - lk_dot(sums->across, ball.aim), ball.aim);
}

/* The gradient of a centre in the world. Pulsar does not rotate an orthographic one, but scales it.
 */
LK_INLINE lk_vec3 lk_center_gradient(const lk_sphere_scene *scene, const lk_camera *camera,
                                     lk_vec3 gradient) {
    if (scene->orthographic && scene->pulsar_gradient) {
        const lk_vec3 axes = lk_rotate_to_world(camera, lk_vec(1, 1, 1));
        return lk_vec(gradient.x * axes.x, gradient.y * axes.y, gradient.z * axes.z);
    }
    return lk_rotate_to_world(camera, gradient);
}

/* The area of Pulsar's box, or 0 if the box is too small for its gradient to move the sphere. */
LK_INLINE float lk_pulsar_area(const lk_sphere_scene *scene, const lk_lens *lens,
                               lk_placed placed) {
    const float width =
        lk_pulsar_box_length(lk_columns_of(lens, placed.center, placed.radius), scene->width);
    const float height =
        lk_pulsar_box_length(lk_rows_of(lens, placed.center, placed.radius), scene->height);
    return width < 3.0f || height < 3.0f ? 0.0f : width * height;
}

/* A camera's gradient, laid out as lk_camera, then the count that Pulsar divides it by. */
enum { LK_CAMERA_SUMS = LK_CAMERA_FLOATS + 1 };

#define LK_PULSAR_CAMERA_SCALE 0.001f

/* Adds `scale` times a sphere's terms. `lever` leads from the eye to its centre, whose gradient is
   `seen` in the camera's frame and `moved` in the world. */
LK_INLINE void lk_add_pose_terms(float *camera_sums, lk_vec3 lever, lk_vec3 seen, lk_vec3 moved,
                                 float scale) {
    const float levers[] = {scale * lever.x, scale * lever.y, scale * lever.z},
                shifts[] = {moved.x, moved.y, moved.z};
    for (int row = 0; row < 3; row++) {
        float *sums = &camera_sums[4 * row];
        sums[0] = lk_fma(levers[row], seen.x, sums[0]);
        sums[1] = lk_fma(levers[row], seen.y, sums[1]);
        sums[2] = lk_fma(levers[row], seen.z, sums[2]);
        sums[3] = lk_fma(-scale, shifts[row], sums[3]);
    }
}

/* Likewise for the intrinsics and the count. `area` is lk_pulsar_area's. */
LK_INLINE void lk_add_lens_terms(float *camera_sums, const lk_lens *lens, const lk_ball_sums *sums,
                                 float area, float scale) {
    camera_sums[12] -= scale * lens->inverse_fx * sums->aa;
    camera_sums[13] -= scale * lens->inverse_fy * sums->bb;
    camera_sums[14] -= scale * lens->inverse_fx * sums->a;
    camera_sums[15] -= scale * lens->inverse_fy * sums->b;
    camera_sums[LK_CAMERA_FLOATS] += area == 0.0f ? sums->count : lk_clamp(sums->count, 0.0f, 1.0f);
}

LK_INLINE void lk_write_camera_gradient(const lk_spheres_backward_args *call, int view, int entry,
                                        double sum, double count) {
    const double mean = call->scene.pulsar_gradient && count > 0.0 ? sum / count : sum;
    call->to_cameras[view * LK_CAMERA_FLOATS + entry] =
        call->poses_only && entry >= LK_POSE_FLOATS ? 0.0f : (float)mean;
}

#endif
