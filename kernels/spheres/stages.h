/* The stages that spheres.c strings together, and those of their steps that are plain C. Only the
   GPU uses beams and horizons. */
#ifndef LK_SPHERES_STAGES_H
#define LK_SPHERES_STAGES_H

#include "core/dispatch.h"
#include "spheres/bins.h"
#include "spheres/gradient.h"

enum { LK_TILE_WIDTH = 8, LK_TILE_HEIGHT = 4, LK_TILE_PIXELS = LK_TILE_WIDTH * LK_TILE_HEIGHT };

typedef struct {
    lk_spheres_render_args call;
    lk_trace trace;
    lk_bins bins;
} lk_draw_args;

LK_INLINE int64_t lk_pixel_index(const lk_sphere_scene *scene, int view, int x, int y) {
    const int index =
        (view * scene->height + y) * scene->width + x; /* within LK_SPHERES_MAX_ITEMS */
    return index;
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

/* A cone that holds the rays of a tile. */
typedef struct {
    lk_ray axis;
    float spread;
} lk_beam;

LK_INLINE lk_beam lk_beam_of(const lk_lens *lens, float left, float top) {
    const float x = 0.5f * (LK_TILE_WIDTH - 1), y = 0.5f * (LK_TILE_HEIGHT - 1);
    const lk_vec3 corner = lk_vec(x * lens->inverse_fx, y * lens->inverse_fy, 0.0f);
    const lk_beam beam = {lk_ray_of(lens, left + x, top + y),
                          lk_fma(1.01f, lk_sqrt(lk_dot(corner, corner)), 1e-6f)};
    return beam;
}

/* Whether some ray of the beam may hit the ball. */
LK_INLINE bool lk_beam_meets(const lk_lens *lens, lk_beam beam, lk_ball ball) {
    const float reach = lk_sqrt(ball.reach_squared) + beam.spread;
    return lk_hit_of(lens, beam.axis, ball).squared <= reach * reach;
}

/* A sphere has no gradient at a pixel whose *horizon* is below the sphere's own. For Pulsar's
   gradient both are depths. Otherwise they are negated scores, and what is dropped weighs 2^-60.
   A tile's is its pixels' highest, or infinite if one is outside the image or has a floored
   divisor. */
LK_INLINE float lk_pixel_horizon(const lk_lens *lens, bool pulsar, float top,
                                 uint64_t last_tracked) {
    if (pulsar) {
        return last_tracked == LK_NO_RANK ? INFINITY
                                          : lk_bits_float((uint32_t)(last_tracked >> 32));
    }
    return 60.0f / lens->falloff.rate - top;
}

LK_INLINE float lk_sphere_horizon(const lk_lens *lens, bool pulsar, lk_ball ball) {
    const float nearest = lk_nearest_depth(lens, ball);
    return pulsar ? nearest : -lk_score(lens, ball.opacity, nearest);
}

/* Whether every hit must be visited, however little it weighs. */
LK_INLINE bool lk_counts_hits(const lk_spheres_render_args *call) {
    return call->hits || call->state;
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

/* A pixel's background, which is NULL for zeros, and its colour. */
typedef struct {
    const float *background;
    float *color;
    float scale;
} lk_output;

LK_INLINE lk_output lk_output_at(const lk_spheres_render_args *call, int view, int x, int y,
                                 lk_blend blend) {
    const lk_per_pixel *background = &call->scene.background;
    const lk_output output = {background->data ? background->data + view * background->view +
                                                     y * background->row + x * background->column
                                               : NULL,
                              call->color +
                                  lk_pixel_index(&call->scene, view, x, y) * call->scene.channels,
                              1.0f / lk_divisor(blend.total)};
    return output;
}

LK_INLINE void lk_write_channel(const lk_sphere_scene *scene, lk_output output, int channel,
                                lk_blend blend, float sum) {
    const float behind =
        output.background ? output.background[channel * scene->background.channel] : 0.0f;
    output.color[channel] = lk_fma(blend.background, behind, sum) * output.scale;
}

/* All that a pixel has gathered, but for its features. */
typedef struct {
    lk_blend blend;
    int hits;
    float largest_key;
    uint64_t limit, last_tracked;
} lk_pixel;

LK_INLINE void lk_write_pixel(const lk_draw_args *args, const lk_lens *lens, int view, int x, int y,
                              lk_pixel pixel) {
    const lk_spheres_render_args *call = &args->call;
    const lk_sphere_scene *scene = &call->scene;
    const int64_t at = lk_pixel_index(scene, view, x, y);
    const float scale = 1.0f / lk_divisor(pixel.blend.total);
    const lk_pixel_state state = {pixel.blend.top, pixel.blend.total};
    call->depth[at] = pixel.blend.depth * scale;
    call->alpha[at] = 1.0f - pixel.blend.background * scale;
    args->trace.pixels[at] = state;
    if (args->trace.last_blended) {
        args->trace.last_blended[at] = pixel.limit;
    }
    if (args->trace.last_tracked) {
        args->trace.last_tracked[at] = pixel.last_tracked;
    }
    if (call->hits) {
        call->hits[at] = pixel.hits;
    }
    if (call->state) {
        call->state[3 * at] = state.top > lens->falloff.background_score
                                  ? (state.top + lens->falloff.far) * lens->falloff.sharpness
                                  : scene->background_depth / scene->gamma;
        call->state[3 * at + 1] = state.total;
        call->state[3 * at + 2] = pixel.largest_key;
    }
}

/* Lists the hit of `rank`, which may be LK_NO_RANK. The call must have ids. */
LK_INLINE void lk_write_tracked(const lk_draw_args *args, const lk_lens *lens, int view, int x,
                                int y, lk_blend blend, int slot, uint64_t rank) {
    const lk_spheres_render_args *call = &args->call;
    const lk_sphere_scene *scene = &call->scene;
    const int64_t at = lk_pixel_index(scene, view, x, y) * scene->track + slot;
    const int sphere = (int32_t)(uint32_t)rank; /* -1 for LK_NO_RANK */
    call->ids[at] = sphere;
    if (call->depths) {
        call->depths[at] = sphere < 0 ? -1.0f : lk_bits_float((uint32_t)(rank >> 32));
    }
    float weight = 0.0f;
    if (call->weights && sphere >= 0) {
        const lk_ball ball =
            lk_ball_at(lens, lk_place(scene, &args->trace.views[view].camera, view, sphere),
                       lk_opacity_of(scene, view, sphere));
        const lk_hit hit = lk_hit_of(lens, lk_ray_of(lens, (float)x, (float)y), ball);
        weight = ball.opacity * hit.coverage *
                 lk_exp2(-fabsf(blend.top - hit.score) * lens->falloff.rate);
    }
    if (call->weights) {
        call->weights[at] = weight / lk_divisor(blend.total);
    }
}

typedef struct __attribute__((aligned(16))) {
    float values[4];
} lk_quad;

/* How the GPU divides the backward pass. */
enum {
    LK_FIRST_LARGE_LEVEL = 3,  /* boxes over 17 pixels, which take a whole warp */
    LK_FIRST_SHARED_LEVEL = 6, /* boxes over 129 pixels, which several warps may share */
    LK_WIDE_QUADS = 5,         /* taken at once, if there is more than one */
};

typedef struct {
    lk_spheres_backward_args call;
    lk_trace trace;
    int quads;
    lk_quad *slopes; /* [quads, views, height, width]: a pixel's base, its factors, then zeros */
    float *depth_slopes;              /* [views, height, width], if the depth has a gradient */
    int small_workers, large_workers; /* that share each view */
    float *camera_sums;               /* [views, LK_CAMERA_SUMS, all workers] */
    int level_parts;                  /* the most that the spheres of a shared level are cut into */
    float *parts; /* the GPU's: [layers of quads, views, shared levels, level_parts, sums] */
} lk_differentiate_args;

LK_INLINE int64_t lk_pixel_count(const lk_sphere_scene *scene) {
    return lk_pixel_index(scene, scene->views, 0, 0);
}

/* `quads` is apart from the arguments so that a caller can make it a constant. */
LK_INLINE void lk_find_slope(const lk_differentiate_args *args, int quads, int view, int x, int y) {
    const lk_spheres_backward_args *call = &args->call;
    const int64_t at = lk_pixel_index(&call->scene, view, x, y);
    const float scale = 1.0f / lk_divisor(args->trace.pixels[at].total);
    lk_quad head = {{0}};
    float shade = 0.0f;
    for (int quad = 0; quad < quads; quad++) {
        lk_quad factors;
        for (int i = 0; i < 4; i++) {
            const int channel = 4 * quad + i - 1;
            const bool real = channel >= 0 && channel < call->scene.channels;
            factors.values[i] =
                real ? lk_pixel_at(call->color_gradient, view, x, y, channel) * scale : 0.0f;
            shade = lk_fma(factors.values[i],
                           real ? call->color[at * call->scene.channels + channel] : 0.0f, shade);
        }
        if (quad == 0) {
            head = factors;
        } else {
            args->slopes[quad * lk_pixel_count(&call->scene) + at] = factors;
        }
    }
    /* Summed in the order of a hit's own terms, so that a lone hit cancels as exactly as it can. */
    if (call->depth_gradient.data) {
        args->depth_slopes[at] = lk_pixel_at(call->depth_gradient, view, x, y, 0) * scale;
        shade = lk_fma(args->depth_slopes[at], call->depth[at], shade);
    }
    if (call->alpha_gradient.data) {
        shade -=
            lk_pixel_at(call->alpha_gradient, view, x, y, 0) * scale * (1.0f - call->alpha[at]);
    }
    head.values[0] = -shade;
    args->slopes[at] = head;
}

/* Zeroes entries first, first + step, ... of every sum that the backward pass adds to. */
LK_INLINE void lk_clear_sums(const lk_differentiate_args *args, int64_t first, int64_t step) {
    const lk_spheres_backward_args *call = &args->call;
    const lk_per_sphere sums[] = {call->to_centers, call->to_radii, call->to_features,
                                  call->to_opacity};
    const int widths[] = {3, 1, call->scene.channels, 1};
    for (int which = 0; which < 4; which++) {
        const int64_t size =
            (int64_t)widths[which] * call->scene.count * (sums[which].view ? call->scene.views : 1);
        for (int64_t i = first; sums[which].data && i < size; i += step) {
            sums[which].data[i] = 0.0f;
        }
    }
}

/* Whether a hit was within the limit on hits, if there is one. */
LK_INLINE bool lk_was_blended(const lk_trace *trace, const lk_lens *lens, int64_t pixel, int sphere,
                              lk_ball ball) {
    return !trace->last_blended ||
           lk_rank(lk_key_of(lens, ball), sphere) <= trace->last_blended[pixel];
}

LK_DECLARE_KERNEL(lk_sort_spheres, lk_draw_args);
LK_DECLARE_KERNEL(lk_draw_spheres, lk_draw_args);
LK_DECLARE_KERNEL(lk_differentiate_spheres, lk_differentiate_args);
LK_DECLARE_KERNEL(lk_check_spheres, lk_spheres_check_args);

#endif
