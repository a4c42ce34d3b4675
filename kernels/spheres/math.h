/* The formulas of sphere rendering, for both devices. All geometry is in the camera's frame. */
#ifndef LK_SPHERES_MATH_H
#define LK_SPHERES_MATH_H

#include "spheres/spheres.h"

#define LK_SPHERE_EPSILON 1e-6f
#define LK_CENTRAL_PIXELS 0.75f /* a pixel this near a centre is hit, however small the sphere */

LK_INLINE float *lk_sphere_at(lk_per_sphere values, int view, int sphere) {
    return values.data + view * values.view + sphere * values.sphere;
}

LK_INLINE float lk_pixel_at(lk_per_pixel values, int view, int x, int y, int channel) {
    return values.data ? values.data[view * values.view + y * values.row + x * values.column +
                                     channel * values.channel]
                       : 0.0f;
}

LK_INLINE lk_vec3 lk_center_of(const lk_sphere_scene *scene, int view, int sphere) {
    const float *center = lk_sphere_at(scene->centers, view, sphere);
    return lk_vec(center[0], center[scene->centers.channel], center[2 * scene->centers.channel]);
}

/* Before the clamp. */
LK_INLINE float lk_opacity_of(const lk_sphere_scene *scene, int view, int sphere) {
    return scene->opacity.data ? *lk_sphere_at(scene->opacity, view, sphere) : 1.0f;
}

LK_INLINE int lk_problems_of(const lk_sphere_scene *scene, int view, int sphere) {
    const lk_vec3 center = lk_center_of(scene, view, sphere);
    const float radius = *lk_sphere_at(scene->radii, view, sphere);
    const float opacity = lk_opacity_of(scene, view, sphere);
    return (lk_is_finite(center.x) && lk_is_finite(center.y) && lk_is_finite(center.z)
                ? 0
                : LK_BAD_CENTER) |
           (lk_is_finite(radius) && radius > LK_SPHERE_EPSILON ? 0 : LK_BAD_RADIUS) |
           (opacity >= 0.0f && opacity <= 1.0f ? 0 : LK_BAD_OPACITY);
}

/* What all hits of one view share. */
typedef struct {
    bool orthographic;
    float fx, fy, cx, cy, inverse_fx, inverse_fy;
    float pixel; /* 1 / sqrt(fx fy): a pixel's size at unit distance */
    float shift; /* of orthographic rays, in pixels */
    float far;
    float sharpness; /* 1 / (gamma (far - near)) */
    float rate;      /* the same for powers of 2 */
    float background_score;
} lk_lens;

/* `orthographic` is apart from the scene so that a caller can make it a constant. */
LK_INLINE lk_lens lk_lens_of(const lk_sphere_scene *scene, const lk_camera *camera,
                             bool orthographic) {
    const float range = scene->far - scene->near;
    lk_lens lens;
    lens.orthographic = orthographic;
    lens.fx = camera->fx;
    lens.fy = camera->fy;
    lens.cx = camera->cx;
    lens.cy = camera->cy;
    lens.inverse_fx = 1.0f / camera->fx;
    lens.inverse_fy = 1.0f / camera->fy;
    lens.pixel = lk_sqrt(lens.inverse_fx * lens.inverse_fy);
    lens.shift = orthographic && scene->pulsar_rays ? 0.5f : 0.0f;
    lens.far = scene->far;
    lens.sharpness = 1.0f / (scene->gamma * range);
    lens.rate = 1.44269504f * lens.sharpness;
    lens.background_score = scene->background_depth * range - scene->far;
    return lens;
}

typedef struct {
    lk_vec3 center;
    float radius, opacity;
    float distance; /* to the centre; for an orthographic camera, along the view */
} lk_ball;

LK_INLINE lk_ball lk_ball_at(const lk_lens *lens, lk_vec3 center, float radius, float opacity) {
    const lk_ball ball = {center, radius, lk_clamp(opacity, 0.0f, 1.0f),
                          lens->orthographic ? center.z : sqrtf(lk_dot(center, center))};
    return ball;
}

LK_INLINE lk_ball lk_ball_of(const lk_sphere_scene *scene, const lk_camera *camera,
                             const lk_lens *lens, int view, int sphere) {
    return lk_ball_at(
        lens, lk_rotate_to_camera(camera, lk_from_eye(camera, lk_center_of(scene, view, sphere))),
        *lk_sphere_at(scene->radii, view, sphere), lk_opacity_of(scene, view, sphere));
}

LK_INLINE float lk_key_of(lk_ball ball) {
    return ball.distance - ball.radius;
}

/* No hit of the ball is nearer. A central hit outside a tiny ball lies a little before its key. */
LK_INLINE float lk_nearest_depth(const lk_lens *lens, lk_ball ball) {
    return lk_key_of(ball) -
           ball.distance * (1e-6f + (lens->orthographic ? 0.0f : 0.3f * lens->pixel * lens->pixel));
}

/* A hit's exponent is (score + far) * sharpness. Leaving far out keeps the digits of the depth. */
LK_INLINE float lk_score(const lk_lens *lens, float opacity, float depth) {
    return lk_madd(-opacity, depth, (opacity - 1.0f) * lens->far);
}

/* Orders hits by a depth or a key, then by sphere. */
LK_INLINE uint64_t lk_rank(float depth, int sphere) {
    return (uint64_t)lk_float_bits(depth > 0.0f ? depth : 0.0f) << 32 | (uint32_t)sphere;
}

#define LK_NO_RANK UINT64_MAX

/* Columns or rows, as real pixel indices. */
typedef struct {
    float low, high;
} lk_span;

/* The silhouette along one axis. A tangent at or past 90 degrees has no image. */
LK_INLINE lk_span lk_extent(bool orthographic, float across, float along, float radius, float focal,
                            float principal) {
    lk_span span = {across - radius, across + radius};
    if (!orthographic) {
        const float squared = across * across + along * along - radius * radius;
        const float tangent = lk_sqrt(lk_larger(squared, 0.0f));
        const float low = along * tangent + across * radius,
                    high = along * tangent - across * radius;
        span.low =
            squared > 0.0f && low > 0.0f ? (across * tangent - along * radius) / low : -INFINITY;
        span.high =
            squared > 0.0f && high > 0.0f ? (across * tangent + along * radius) / high : INFINITY;
    }
    span.low = span.low * focal + (principal - 0.5f);
    span.high = span.high * focal + (principal - 0.5f);
    return span;
}

LK_INLINE lk_span lk_columns_of(const lk_lens *lens, lk_vec3 center, float radius) {
    return lk_extent(lens->orthographic, center.x, center.z, radius, lens->fx, lens->cx);
}

LK_INLINE lk_span lk_rows_of(const lk_lens *lens, lk_vec3 center, float radius) {
    return lk_extent(lens->orthographic, center.y, center.z, radius, lens->fy, lens->cy);
}

/* Pixels left..right and top..bottom, inclusive. It is empty if right < left. */
typedef struct __attribute__((aligned(8))) {
    int16_t left, top, right, bottom;
} lk_box;

/* Widens an orthographic span to the central pixel. */
LK_INLINE lk_span lk_with_central(lk_span span, float shift) {
    const float middle = 0.5f * (span.low + span.high);
    const lk_span both = {-lk_larger(-span.low - shift, 0.5f - middle),
                          lk_larger(span.high + shift, middle + 0.5f)};
    return both;
}

/* Holds every pixel that the sphere hits, and is empty if the sphere is culled or left out.
   Comparisons are written so that NaN culls. */
LK_INLINE lk_box lk_box_of(const lk_sphere_scene *scene, const lk_lens *lens, lk_ball ball,
                           float raw_opacity) {
    const float width = (float)scene->width, height = (float)scene->height;
    lk_box box = {0, 0, -1, -1};
    lk_span x = lk_columns_of(lens, ball.center, ball.radius),
            y = lk_rows_of(lens, ball.center, ball.radius);
    const float length = lk_sqrt(lk_dot(ball.center, ball.center));
    if (!(ball.radius > LK_SPHERE_EPSILON && lk_is_finite(raw_opacity) &&
          lk_key_of(ball) >= scene->near && lk_key_of(ball) <= scene->far &&
          ball.center.z >= LK_SPHERE_EPSILON * length && x.high > 0.0f && y.high > 0.0f &&
          x.low < width - 0.5f && y.low <= height - 0.5f && lens->fx > 0.0f && lens->fy > 0.0f)) {
        return box;
    }
    const float central = LK_CENTRAL_PIXELS * lens->pixel * ball.distance;
    if (lens->orthographic) {
        x = lk_with_central(x, lens->shift);
        y = lk_with_central(y, lens->shift);
    } else if (central > ball.radius) {
        x = lk_columns_of(lens, ball.center, central);
        y = lk_rows_of(lens, ball.center, central);
    }
    const float slack = 0.02f; /* pixels; more than the rounding of an extent */
    const float left = ceilf(lk_clamp(x.low - slack, 0.0f, width)),
                right = floorf(lk_clamp(x.high + slack, -1.0f, width - 1.0f));
    const float top = ceilf(lk_clamp(y.low - slack, 0.0f, height)),
                bottom = floorf(lk_clamp(y.high + slack, -1.0f, height - 1.0f));
    if (left <= right && top <= bottom) {
        box.left = (int16_t)left;
        box.top = (int16_t)top;
        box.right = (int16_t)right;
        box.bottom = (int16_t)bottom;
    }
    return box;
}

/* The length of Pulsar's own, looser box along one axis. Its gradient depends on it. */
LK_INLINE float lk_pulsar_box_length(lk_span span, int size) {
    return lk_clamp(ceilf(span.high) + 1.0f, 0.0f, (float)size) - floorf(lk_larger(span.low, 0.0f));
}

typedef struct {
    float a, b; /* where it meets the plane z = 1, or where an orthographic ray starts */
    lk_vec3 direction;
} lk_ray;

LK_INLINE lk_ray lk_ray_of(const lk_lens *lens, int x, int y) {
    lk_ray ray;
    ray.a = ((float)x + (0.5f - lens->shift - lens->cx)) * lens->inverse_fx;
    ray.b = ((float)y + (0.5f - lens->shift - lens->cy)) * lens->inverse_fy;
    const float scale = lens->orthographic
                            ? 0.0f
                            : lk_inverse_sqrt(lk_madd(ray.a, ray.a, lk_madd(ray.b, ray.b, 1.0f)));
    ray.direction = lk_vec(ray.a * scale, ray.b * scale, lens->orthographic ? 1.0f : scale);
    return ray;
}

typedef struct {
    bool found, tiny;
    lk_vec3 offset; /* from the ray's point at the ball's distance to the centre */
    float gap;      /* its length */
    float sag;      /* the distance less the centre's depth along the ray */
    float half_chord, coverage, depth, score;
} lk_hit;

/* Everything follows from the short offset, so nothing large cancels. */
LK_INLINE lk_hit lk_hit_of(const lk_lens *lens, lk_ray ray, lk_ball ball) {
    lk_hit hit;
    hit.offset = lens->orthographic ? lk_vec(ball.center.x - ray.a, ball.center.y - ray.b, 0.0f)
                                    : lk_add_scaled(ball.center, -ball.distance, ray.direction);
    const float squared = lk_dot(hit.offset, hit.offset);
    const float pixel = lens->orthographic ? lens->pixel : lens->pixel * ball.distance;
    const float limit = 0.5f + LK_SPHERE_EPSILON;
    hit.gap = lk_sqrt(squared);
    const bool in_column = fabsf(hit.offset.x * lens->fx - lens->shift) < limit;
    const bool in_row = fabsf(hit.offset.y * lens->fy - lens->shift) < limit;
    const bool central =
        lens->orthographic ? in_column & in_row : hit.gap < LK_CENTRAL_PIXELS * pixel;
    hit.found = (hit.gap <= ball.radius) | central;
    hit.tiny = central & (ball.radius < pixel);
    hit.coverage =
        hit.tiny ? 1.0f : lk_larger(lk_madd(-hit.gap, lk_inverse(ball.radius), 1.0f), 0.0f);
    hit.sag = lens->orthographic ? 0.0f : 0.5f * squared * lk_inverse(ball.distance);
    hit.half_chord = lk_sqrt(
        lk_larger(lk_madd(hit.sag, hit.sag, lk_madd(ball.radius, ball.radius, -squared)), 0.0f));
    hit.depth = ball.distance - (hit.sag + hit.half_chord);
    hit.score = lk_score(lens, ball.opacity, hit.depth);
    return hit;
}

/* A pixel's running blend. Its sums of features are kept apart. */
typedef struct {
    float top; /* the largest score so far */
    float total, background, depth;
} lk_blend;

/* A feature's sum becomes sum * keep + weight * feature. */
typedef struct {
    float keep, weight;
} lk_share;

LK_INLINE lk_blend lk_empty_blend(const lk_lens *lens) {
    const lk_blend blend = {lens->background_score, 1.0f, 1.0f, 0.0f};
    return blend;
}

/* One exponential serves either to fade the hit, or everything before it. */
LK_INLINE lk_share lk_blend_hit(lk_blend *blend, const lk_lens *lens, lk_ball ball, lk_hit hit) {
    const float lead = hit.score - blend->top, fade = lk_exp2(-fabsf(lead) * lens->rate);
    const bool rises = hit.found & (lead > 0.0f);
    const float weight = ball.opacity * hit.coverage * (rises ? 1.0f : fade);
    const lk_share share = {rises ? fade : 1.0f, hit.found ? weight : 0.0f};
    blend->top = rises ? hit.score : blend->top;
    blend->total = lk_madd(blend->total, share.keep, share.weight);
    blend->background *= share.keep;
    blend->depth = lk_madd(blend->depth, share.keep, share.weight * hit.depth);
    return share;
}

LK_INLINE float lk_divisor(float total) {
    return lk_larger(total, LK_SPHERE_EPSILON);
}

/* Hits that score less than this may be skipped. By default their weight is under 2^-40, which no
   pixel can show even if its divisor is at the floor. */
LK_INLINE float lk_negligible_score(const lk_sphere_scene *scene, const lk_lens *lens,
                                    lk_blend blend) {
    const float allowed = scene->allowed_difference;
    const float power =
        allowed > 0.0f ? log2f(lk_divisor(blend.total) * allowed / (1.0f - allowed)) : -40.0f;
    return blend.top + lk_clamp(power, -40.0f, 0.0f) / lens->rate;
}

/* What the backward pass needs of a pixel, besides a factor for each feature. The loss changes with
   a hit's weight by: the factors times its features, plus `depth` times its depth, plus `base`. */
typedef struct __attribute__((aligned(16))) {
    float top, base, depth, total;
} lk_pixel_slope;

/* Sums over one sphere's hits, in the camera's frame. */
typedef struct {
    lk_vec3 center;
    float radius, opacity;
    float a, b, aa, bb; /* gradients of the ray's a and b, and the same times a and b */
    float count;
} lk_ball_sums;

/* Adds one hit, and returns the weight of the pixel's factors in the sphere's feature gradient.
   `shade` is the dot product of those factors with the features. `frozen` drops the geometry. */
LK_INLINE float lk_add_hit_gradient(lk_ball_sums *sums, const lk_lens *lens, lk_ray ray,
                                    lk_ball ball, lk_hit hit, lk_pixel_slope pixel, float shade,
                                    bool pulsar, bool frozen) {
    const float excess = hit.score - pixel.top;
    const float fade = lk_exp2((excess < 0.0f ? excess : 0.0f) * lens->rate);
    const float weight = ball.opacity * hit.coverage * fade;
    const float damping =
        pulsar ? lk_clamp(pixel.total * pixel.total / LK_SPHERE_EPSILON, 0.0f, 1.0f) : 1.0f;
    /* Under the divisor's floor, weights no longer compete, and all fall as the top score rises. */
    const bool floored = !pulsar && pixel.total < LK_SPHERE_EPSILON;
    const float to_weight =
        damping * (lk_madd(pixel.depth, hit.depth, shade) + (floored ? 0.0f : pixel.base));
    const float as_top = floored && excess == 0.0f ? pixel.base * LK_SPHERE_EPSILON : 0.0f;
    const float to_score = lk_madd(to_weight, weight, as_top) * lens->sharpness;
    sums->opacity += lk_madd(to_score, lens->far - hit.depth, to_weight * hit.coverage * fade);
    sums->count += 1.0f;

    const bool flat = frozen || (!pulsar && (hit.tiny || hit.coverage == 0.0f));
    const float to_depth = frozen ? 0.0f : lk_madd(-to_score, ball.opacity, weight * pixel.depth);
    const float to_coverage = flat ? 0.0f : to_weight * ball.opacity * fade;
    const float inverse_radius = lk_inverse(ball.radius);
    const float per_chord = pulsar ? lk_inverse(lk_larger(hit.half_chord, LK_SPHERE_EPSILON))
                            : hit.half_chord > 0.0f ? lk_inverse(hit.half_chord)
                                                    : 0.0f;
    const float chord = to_depth * per_chord;
    const float rim = hit.gap > 0.0f ? to_coverage * inverse_radius * lk_inverse(hit.gap) : 0.0f;
    sums->radius += to_coverage * hit.gap * inverse_radius * inverse_radius - chord * ball.radius;

    const lk_vec3 across = lk_add_scaled(hit.offset, hit.sag, ray.direction);
    sums->center = lk_add_scaled(sums->center, to_depth, ray.direction);
    sums->center = lk_add_scaled(sums->center, chord, across);
    sums->center = lk_add_scaled(sums->center, -rim, hit.offset);
    float to_ray = rim - chord;
    if (!lens->orthographic) {
        sums->center =
            lk_add_scaled(sums->center, -rim * hit.sag * lk_inverse(ball.distance), ball.center);
        to_ray =
            (to_depth - chord * (ball.distance - hit.sag) + rim * ball.distance) * ray.direction.z;
    }
    sums->a = lk_madd(to_ray, across.x, sums->a);
    sums->b = lk_madd(to_ray, across.y, sums->b);
    sums->aa = lk_madd(to_ray * across.x, ray.a, sums->aa);
    sums->bb = lk_madd(to_ray * across.y, ray.b, sums->bb);
    return pulsar ? lk_clamp(pixel.total - LK_SPHERE_EPSILON, 0.0f, weight) : weight;
}

#endif
