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

/* How depths become weights, in every view. */
typedef struct {
    float far;
    float sharpness; /* 1 / (gamma (far - near)) */
    float rate;      /* the same for powers of 2 */
    float background_score;
} lk_falloff;

LK_INLINE lk_falloff lk_falloff_of(const lk_sphere_scene *scene) {
    const float range = scene->far - scene->near, sharpness = 1.0f / (scene->gamma * range);
    const lk_falloff falloff = {scene->far, sharpness, 1.44269504f * sharpness,
                                scene->background_depth * range - scene->far};
    return falloff;
}

/* What all hits of one view share. */
typedef struct {
    int orthographic;
    float fx, fy, cx, cy, inverse_fx, inverse_fy;
    float pixel;   /* 1 / sqrt(fx fy): a pixel's size at unit distance */
    float central; /* no central hit has a longer offset */
    float shift;   /* of orthographic rays, in pixels */
    lk_falloff falloff;
} lk_lens;

LK_INLINE lk_lens lk_lens_of(const lk_sphere_scene *scene, const lk_camera *camera) {
    lk_lens lens;
    lens.orthographic = scene->orthographic;
    lens.fx = camera->fx;
    lens.fy = camera->fy;
    lens.cx = camera->cx;
    lens.cy = camera->cy;
    lens.inverse_fx = 1.0f / camera->fx;
    lens.inverse_fy = 1.0f / camera->fy;
    lens.pixel = lk_sqrt(lens.inverse_fx * lens.inverse_fy);
    lens.central =
        scene->orthographic ? lens.inverse_fx + lens.inverse_fy : LK_CENTRAL_PIXELS * lens.pixel;
    lens.shift = scene->orthographic && scene->pulsar_rays ? 0.5f : 0.0f;
    lens.falloff = lk_falloff_of(scene);
    return lens;
}

typedef struct __attribute__((aligned(16))) {
    lk_vec3 center;
    float radius;
} lk_placed;

LK_INLINE lk_placed lk_place(const lk_sphere_scene *scene, const lk_camera *camera, int view,
                             int sphere) {
    const lk_placed placed = {
        lk_rotate_to_camera(camera, lk_from_eye(camera, lk_center_of(scene, view, sphere))),
        *lk_sphere_at(scene->radii, view, sphere)};
    return placed;
}

/* To the centre; for an orthographic camera, along the view. */
LK_INLINE float lk_distance_of(const lk_lens *lens, lk_placed placed) {
    return lens->orthographic ? placed.center.z : sqrtf(lk_dot(placed.center, placed.center));
}

/* A sphere as rays meet it. In perspective, its lengths but the distance are divided by that. */
typedef struct {
    lk_vec3 aim; /* the centre; an orthographic one has no z */
    float size;  /* the radius */
    float distance, opacity;
    float inverse_size, size_squared;
    float reach_squared; /* a perspective ray hits if its offset's square is at most this, */
    float flat_squared;  /* and is a tiny hit if it is under this */
    float inverse_scale; /* see lk_scale_of */
} lk_ball;

/* `opacity` is clamped already. */
LK_INLINE lk_ball lk_ball_from(const lk_lens *lens, lk_vec3 aim, float size, float distance,
                               float opacity) {
    const float central = lens->central * lens->central;
    const lk_ball ball = {aim,
                          size,
                          distance,
                          opacity,
                          lk_inverse(size),
                          size * size,
                          lk_larger(size * size, central),
                          size < lens->pixel ? central : 0.0f,
                          lens->orthographic ? 1.0f : lk_inverse(distance)};
    return ball;
}

LK_INLINE lk_ball lk_ball_at(const lk_lens *lens, lk_placed placed, float opacity) {
    const float distance = lk_distance_of(lens, placed);
    const float scale = lens->orthographic ? 1.0f : lk_inverse(distance);
    const lk_vec3 aim = lk_vec(placed.center.x * scale, placed.center.y * scale,
                               lens->orthographic ? 0.0f : placed.center.z * scale);
    return lk_ball_from(lens, aim, placed.radius * scale, distance, lk_clamp(opacity, 0.0f, 1.0f));
}

/* What turns a ball's lengths into the world's. */
LK_INLINE float lk_scale_of(const lk_lens *lens, lk_ball ball) {
    return lens->orthographic ? 1.0f : ball.distance;
}

LK_INLINE float lk_key_of(const lk_lens *lens, lk_ball ball) {
    return lk_fma(-ball.size, lk_scale_of(lens, ball), ball.distance);
}

/* No hit of the ball is nearer. A central hit outside a tiny ball lies a little before its key. */
LK_INLINE float lk_nearest_depth(const lk_lens *lens, lk_ball ball) {
    const float margin = 1e-6f + (lens->orthographic ? 0.0f : 0.3f * lens->pixel * lens->pixel);
    return lk_fma(-margin, ball.distance, lk_key_of(lens, ball));
}

/* A hit's exponent is (score + far) * sharpness. Leaving far out keeps the digits of the depth. */
LK_INLINE float lk_score(const lk_lens *lens, float opacity, float depth) {
    return lk_fma(-opacity, depth, lk_fma(opacity, lens->falloff.far, -lens->falloff.far));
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
        const float squared = lk_fma(across, across, lk_fma(along, along, -radius * radius));
        const float tangent = lk_sqrt(lk_larger(squared, 0.0f));
        const float low = lk_fma(along, tangent, across * radius),
                    high = lk_fma(along, tangent, -across * radius);
        span.low = squared > 0.0f && low > 0.0f
                       ? lk_fma(across, tangent, -along * radius) * lk_inverse(low)
                       : -INFINITY;
        span.high = squared > 0.0f && high > 0.0f
                        ? lk_fma(across, tangent, along * radius) * lk_inverse(high)
                        : INFINITY;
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
LK_INLINE lk_box lk_box_of(const lk_sphere_scene *scene, const lk_lens *lens, lk_placed placed,
                           float raw_opacity) {
    const float width = (float)scene->width, height = (float)scene->height;
    lk_box box = {0, 0, -1, -1};
    lk_span x = lk_columns_of(lens, placed.center, placed.radius),
            y = lk_rows_of(lens, placed.center, placed.radius);
    const float distance = lk_distance_of(lens, placed), key = distance - placed.radius;
    const float length =
        lens->orthographic ? lk_sqrt(lk_dot(placed.center, placed.center)) : distance;
    if (!(placed.radius > LK_SPHERE_EPSILON && lk_is_finite(raw_opacity) && key >= scene->near &&
          key <= scene->far && placed.center.z >= LK_SPHERE_EPSILON * length && x.high > 0.0f &&
          y.high > 0.0f && x.low < width - 0.5f && y.low <= height - 0.5f && lens->fx > 0.0f &&
          lens->fy > 0.0f)) {
        return box;
    }
    if (lens->orthographic) {
        x = lk_with_central(x, lens->shift);
        y = lk_with_central(y, lens->shift);
    } else if (lens->central * distance > placed.radius) {
        x = lk_columns_of(lens, placed.center, lens->central * distance);
        y = lk_rows_of(lens, placed.center, lens->central * distance);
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
    float a, b;  /* where it meets the plane z = 1, or where an orthographic ray starts */
    float scale; /* makes (a, b, 1) a unit vector; 1 if orthographic */
} lk_ray;

LK_INLINE lk_ray lk_ray_of(const lk_lens *lens, float x, float y) {
    lk_ray ray;
    ray.a = (x + (0.5f - lens->shift - lens->cx)) * lens->inverse_fx;
    ray.b = (y + (0.5f - lens->shift - lens->cy)) * lens->inverse_fy;
    ray.scale = lens->orthographic
                    ? 1.0f
                    : lk_inverse_sqrt(lk_fma(ray.a, ray.a, lk_fma(ray.b, ray.b, 1.0f)));
    return ray;
}

/* Lengths but the depth are in the ball's units. */
typedef struct {
    bool found, tiny;
    lk_vec3 offset;     /* from the ray's point at the ball's distance to the centre */
    float squared, gap; /* its length's square, and its length */
    float sag;          /* the distance less the centre's depth along the ray */
    float chord_squared, half_chord, coverage, depth, score;
} lk_hit;

/* Everything follows from the short offset, so nothing large cancels. */
LK_INLINE lk_hit lk_hit_of(const lk_lens *lens, lk_ray ray, lk_ball ball) {
    lk_hit hit;
    hit.offset =
        lk_vec(lk_fma(-ray.a, ray.scale, ball.aim.x), lk_fma(-ray.b, ray.scale, ball.aim.y),
               lens->orthographic ? 0.0f : ball.aim.z - ray.scale);
    /* The floor lets a gradient divide by the gap. */
    hit.squared = lk_fma(hit.offset.x, hit.offset.x, lk_fma(hit.offset.y, hit.offset.y, 1e-30f));
    if (lens->orthographic) {
        const float limit = 0.5f + LK_SPHERE_EPSILON;
        const bool in_column = fabsf(hit.offset.x * lens->fx - lens->shift) < limit;
        const bool in_row = fabsf(hit.offset.y * lens->fy - lens->shift) < limit;
        hit.found = (hit.squared <= ball.size_squared) | (in_column & in_row);
        hit.tiny = in_column & in_row & (ball.flat_squared > 0.0f);
        hit.sag = 0.0f;
        hit.chord_squared = ball.size_squared - hit.squared;
    } else {
        hit.squared = lk_fma(hit.offset.z, hit.offset.z, hit.squared);
        hit.found = hit.squared <= ball.reach_squared;
        hit.tiny = hit.squared < ball.flat_squared;
        hit.sag = 0.5f * hit.squared;
        hit.chord_squared = lk_fma(hit.sag, hit.sag, ball.size_squared - hit.squared);
    }
    hit.gap = lk_sqrt(hit.squared);
    hit.coverage =
        hit.tiny ? 1.0f : lk_clamp(lk_fma(-hit.gap, ball.inverse_size, 1.0f), 0.0f, 1.0f);
    hit.half_chord = lk_sqrt(lk_larger(hit.chord_squared, 0.0f));
    hit.depth = lens->orthographic
                    ? ball.distance - hit.half_chord
                    : lk_fma(-ball.distance, hit.sag + hit.half_chord, ball.distance);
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
    const lk_blend blend = {lens->falloff.background_score, 1.0f, 1.0f, 0.0f};
    return blend;
}

/* One exponential serves either to fade the hit, or everything before it. */
LK_INLINE lk_share lk_blend_hit(lk_blend *blend, const lk_lens *lens, lk_ball ball, lk_hit hit) {
    const float lead = hit.score - blend->top, fade = lk_exp2(-fabsf(lead) * lens->falloff.rate);
    const bool rises = hit.found & (lead > 0.0f);
    const float weight = ball.opacity * hit.coverage * (rises ? 1.0f : fade);
    const lk_share share = {rises ? fade : 1.0f, hit.found ? weight : 0.0f};
    blend->top = rises ? hit.score : blend->top;
    blend->total = lk_fma(blend->total, share.keep, share.weight);
    blend->background *= share.keep;
    blend->depth = lk_fma(blend->depth, share.keep, share.weight * hit.depth);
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
    if (allowed == 0.0f) {
        return lk_fma(-40.0f, lk_inverse(lens->falloff.rate), blend.top);
    }
    const float weight = lk_divisor(blend.total) * allowed * lk_inverse(1.0f - allowed);
    return lk_fma(lk_log2(lk_clamp(weight, 0x1p-40f, 1.0f)), lk_inverse(lens->falloff.rate),
                  blend.top);
}

#endif
