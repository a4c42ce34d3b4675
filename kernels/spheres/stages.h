/* The stages that spheres.c strings together, and the steps of each that both devices share. */
#ifndef LK_SPHERES_STAGES_H
#define LK_SPHERES_STAGES_H

#include "core/dispatch.h"
#include "core/sort.h"
#include "spheres/bins.h"

enum { LK_TILE_WIDTH = 8, LK_TILE_HEIGHT = 4, LK_TILE_PIXELS = LK_TILE_WIDTH * LK_TILE_HEIGHT };

typedef struct {
    lk_spheres_render_args call;
    lk_trace trace;
    lk_sort_args sort; /* the CPU uses its buffers alone */
} lk_draw_args;

LK_INLINE int64_t lk_pixel_index(const lk_sphere_scene *scene, int view, int x, int y) {
    return ((int64_t)view * scene->height + y) * scene->width + x;
}

LK_INLINE lk_box lk_tile_at(int column, int row) {
    const lk_box tile = {(int16_t)(column * LK_TILE_WIDTH), (int16_t)(row * LK_TILE_HEIGHT),
                         (int16_t)((column + 1) * LK_TILE_WIDTH - 1),
                         (int16_t)((row + 1) * LK_TILE_HEIGHT - 1)};
    return tile;
}

LK_INLINE int lk_tile_index(const lk_sphere_scene *scene, int view, int column, int row) {
    return (view * lk_ceil_div(scene->height, LK_TILE_HEIGHT) + row) *
               lk_ceil_div(scene->width, LK_TILE_WIDTH) +
           column;
}

/* A sphere has no gradient at a pixel whose *horizon* is below the sphere's own. For Pulsar's
   gradient both are depths. Otherwise they are negated scores, and what is dropped weighs 2^-60. */
LK_INLINE float lk_pixel_horizon(const lk_lens *lens, bool pulsar, float top,
                                 uint64_t last_tracked) {
    if (pulsar) {
        return last_tracked == LK_NO_RANK ? INFINITY
                                          : lk_bits_float((uint32_t)(last_tracked >> 32));
    }
    return 60.0f / lens->rate - top;
}

LK_INLINE float lk_sphere_horizon(const lk_lens *lens, bool pulsar, lk_ball ball) {
    const float nearest = lk_nearest_depth(lens, ball);
    return pulsar ? nearest : -lk_score(lens, ball.opacity, nearest);
}

/* Whether every hit must be visited, however little it weighs. */
LK_INLINE bool lk_counts_hits(const lk_spheres_render_args *call) {
    return call->hits || call->state;
}

/* Keeps the `track` least ranks in order, `stride` apart. The list starts as LK_NO_RANK. */
LK_INLINE void lk_track(uint64_t *list, int stride, int track, uint64_t rank) {
    int slot = track - 1;
    for (; slot > 0 && list[(slot - 1) * stride] > rank; slot--) {
        list[slot * stride] = list[(slot - 1) * stride];
    }
    list[slot * stride] = rank;
}

/* Finds by bisection a rank that exactly max_hits of a pixel's hits do not exceed. Each trial
   counts the hits up to `trial`; the first tries them all. */
typedef struct {
    uint64_t low, high, trial;
    bool settled;
} lk_limit_search;

LK_INLINE lk_limit_search lk_start_search(const lk_sphere_scene *scene) {
    const lk_limit_search search = {lk_rank(scene->near, 0), lk_rank(scene->far, INT32_MAX),
                                    LK_NO_RANK, false};
    return search;
}

LK_INLINE void lk_narrow_search(lk_limit_search *search, int count, int max_hits) {
    const bool first = search->trial == LK_NO_RANK;
    search->settled |=
        (first ? count <= max_hits : count == max_hits) || search->low >= search->high;
    if (!search->settled) {
        if (count < max_hits) {
            search->low = search->trial + 1;
        } else if (!first) {
            search->high = search->trial;
        }
        search->trial = search->low + (search->high - search->low) / 2;
    }
}

LK_INLINE void lk_write_channel(const lk_spheres_render_args *call, int view, int x, int y,
                                int channel, lk_blend blend, float sum) {
    const lk_sphere_scene *scene = &call->scene;
    call->color[lk_pixel_index(scene, view, x, y) * scene->channels + channel] =
        lk_madd(blend.background, lk_pixel_at(scene->background, view, x, y, channel), sum) /
        lk_divisor(blend.total);
}

/* All that a pixel has gathered, but for its features. */
typedef struct {
    lk_blend blend;
    int hits;
    float largest_key;
    uint64_t limit;
    const uint64_t *tracked; /* LK_TILE_PIXELS apart */
} lk_pixel;

LK_INLINE void lk_write_pixel(const lk_draw_args *args, const lk_lens *lens, int view, int x, int y,
                              lk_pixel pixel) {
    const lk_spheres_render_args *call = &args->call;
    const lk_sphere_scene *scene = &call->scene;
    const int64_t at = lk_pixel_index(scene, view, x, y);
    const float divisor = lk_divisor(pixel.blend.total);
    const lk_pixel_state state = {pixel.blend.top, pixel.blend.total};
    call->depth[at] = pixel.blend.depth / divisor;
    call->alpha[at] = 1.0f - pixel.blend.background / divisor;
    args->trace.pixels[at] = state;
    if (args->trace.last_blended) {
        args->trace.last_blended[at] = pixel.limit;
    }
    if (args->trace.last_tracked) {
        args->trace.last_tracked[at] = pixel.tracked[(scene->track - 1) * LK_TILE_PIXELS];
    }
    if (call->hits) {
        call->hits[at] = pixel.hits;
    }
    if (call->state) {
        call->state[3 * at] = state.top > lens->background_score
                                  ? (state.top + lens->far) * lens->sharpness
                                  : scene->background_depth / scene->gamma;
        call->state[3 * at + 1] = state.total;
        call->state[3 * at + 2] = pixel.largest_key;
    }
    for (int slot = 0; call->ids && slot < scene->track; slot++) {
        const uint64_t rank = pixel.tracked[slot * LK_TILE_PIXELS];
        const int sphere = (int32_t)(uint32_t)rank; /* -1 for LK_NO_RANK */
        call->ids[at * scene->track + slot] = sphere;
        if (call->depths) {
            call->depths[at * scene->track + slot] =
                sphere < 0 ? -1.0f : lk_bits_float((uint32_t)(rank >> 32));
        }
        float weight = 0.0f;
        if (call->weights && sphere >= 0) {
            const lk_ball ball = lk_ball_of(scene, &args->trace.cameras[view], lens, view, sphere);
            const lk_hit hit = lk_hit_of(lens, lk_ray_of(lens, x, y), ball);
            weight =
                ball.opacity * hit.coverage * lk_exp2(-fabsf(state.top - hit.score) * lens->rate);
        }
        if (call->weights) {
            call->weights[at * scene->track + slot] = weight / divisor;
        }
    }
}

/* A camera's gradient, then the count that Pulsar divides it by. */
enum { LK_CAMERA_SUMS = LK_CAMERA_FLOATS + 1 };

typedef struct {
    lk_spheres_backward_args call;
    lk_trace trace;
    int slope_floats;   /* a pixel's lk_pixel_slope and factors, padded to a multiple of 4 */
    float *slopes;      /* [views, height, width, slope_floats] */
    int workers;        /* that share each view */
    float *camera_sums; /* [views, workers, LK_CAMERA_SUMS] */
    float *counts;      /* [views * count], for Pulsar's gradient of spheres that warps share */
} lk_differentiate_args;

LK_INLINE void lk_find_slope(const lk_differentiate_args *args, int view, int x, int y) {
    const lk_spheres_backward_args *call = &args->call;
    const int64_t at = lk_pixel_index(&call->scene, view, x, y);
    const lk_pixel_state state = args->trace.pixels[at];
    const float scale = 1.0f / lk_divisor(state.total);
    const float to_depth = lk_pixel_at(call->depth_gradient, view, x, y, 0) * scale;
    const float to_alpha = lk_pixel_at(call->alpha_gradient, view, x, y, 0) * scale;
    lk_pixel_slope *slope = (lk_pixel_slope *)&args->slopes[at * args->slope_floats];
    float shade = 0.0f;
    for (int first = 0; first < call->scene.channels; first += 4) {
        float factors[4];
        for (int i = 0; i < 4; i++) {
            const bool real = first + i < call->scene.channels;
            factors[i] =
                real ? lk_pixel_at(call->color_gradient, view, x, y, first + i) * scale : 0.0f;
            shade =
                lk_madd(factors[i],
                        real ? call->color[at * call->scene.channels + first + i] : 0.0f, shade);
        }
        const lk_pixel_slope four = {factors[0], factors[1], factors[2], factors[3]};
        slope[1 + first / 4] = four; /* one wide store */
    }
    /* Summed in the order of a hit's own terms, so that a lone hit cancels as exactly as it can. */
    const float base =
        to_alpha * (1.0f - call->alpha[at]) - lk_madd(to_depth, call->depth[at], shade);
    const lk_pixel_slope head = {state.top, base, to_depth, state.total};
    *slope = head;
}

/* Zeroes entries first, first + step, ... of every sum that the backward pass adds to. */
LK_INLINE void lk_clear_sums(const lk_differentiate_args *args, int64_t first, int64_t step) {
    const lk_spheres_backward_args *call = &args->call;
    const lk_per_sphere counts = {args->counts, 1, 1, 1};
    const lk_per_sphere sums[] = {call->to_centers, call->to_radii, call->to_features,
                                  call->to_opacity, counts};
    const int widths[] = {3, 1, call->scene.channels, 1, 1};
    for (int which = 0; which < 5; which++) {
        const int64_t size =
            (int64_t)widths[which] * call->scene.count * (sums[which].view ? call->scene.views : 1);
        for (int64_t i = first; sums[which].data && i < size; i += step) {
            sums[which].data[i] = 0.0f;
        }
    }
}

/* Whether a hit was blended and, for Pulsar's gradient, tracked. */
LK_INLINE bool lk_has_gradient(const lk_trace *trace, int64_t pixel, int sphere, lk_ball ball,
                               lk_hit hit, bool pulsar) {
    return hit.found && (!pulsar || lk_rank(hit.depth, sphere) <= trace->last_tracked[pixel]) &&
           (!trace->last_blended || lk_rank(lk_key_of(ball), sphere) <= trace->last_blended[pixel]);
}

/* The area of Pulsar's box, or 0 if the box is too small for its gradient to move the sphere. */
LK_INLINE float lk_pulsar_area(const lk_sphere_scene *scene, const lk_lens *lens, lk_ball ball) {
    const float width =
        lk_pulsar_box_length(lk_columns_of(lens, ball.center, ball.radius), scene->width);
    const float height =
        lk_pulsar_box_length(lk_rows_of(lens, ball.center, ball.radius), scene->height);
    return width < 3.0f || height < 3.0f ? 0.0f : width * height;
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

/* Adds `scale` times a sphere's terms to a camera's gradient, laid out as lk_camera. */
LK_INLINE void lk_add_camera_terms(float *camera_sums, const lk_sphere_scene *scene,
                                   const lk_camera *camera, const lk_lens *lens, lk_ball ball,
                                   const lk_ball_sums *sums, float scale) {
    const lk_vec3 away = lk_rotate_to_world(camera, ball.center),
                  moved = lk_center_gradient(scene, camera, sums->center);
    const float lever[] = {away.x, away.y, away.z}, shift[] = {moved.x, moved.y, moved.z};
    for (int row = 0; row < 3; row++) {
        camera_sums[4 * row] += scale * lever[row] * sums->center.x;
        camera_sums[4 * row + 1] += scale * lever[row] * sums->center.y;
        camera_sums[4 * row + 2] += scale * lever[row] * sums->center.z;
        camera_sums[4 * row + 3] -= scale * shift[row];
    }
    camera_sums[12] -= scale * lens->inverse_fx * sums->aa;
    camera_sums[13] -= scale * lens->inverse_fy * sums->bb;
    camera_sums[14] -= scale * lens->inverse_fx * sums->a;
    camera_sums[15] -= scale * lens->inverse_fy * sums->b;
}

#define LK_PULSAR_CAMERA_SCALE 0.001f

LK_INLINE void lk_write_camera_gradient(const lk_spheres_backward_args *call, int view, int entry,
                                        double sum, double count) {
    const double mean = call->scene.pulsar_gradient && count > 0.0 ? sum / count : sum;
    call->to_cameras[view * LK_CAMERA_FLOATS + entry] =
        call->poses_only && entry >= LK_POSE_FLOATS ? 0.0f : (float)mean;
}

LK_DECLARE_KERNEL(lk_sort_spheres, lk_draw_args);
LK_DECLARE_KERNEL(lk_draw_spheres, lk_draw_args);
LK_DECLARE_KERNEL(lk_differentiate_spheres, lk_differentiate_args);
LK_DECLARE_KERNEL(lk_check_spheres, lk_spheres_check_args);

#endif
