/* A ray through the spheres of a background, and the gradient of what it sees there. One thread
   follows it: where each sample lies is known beforehand, so its loads do not wait on one another.

   An element is the four values of one layer of one row. */
#ifndef LK_VOXELS_SHELLS_H
#define LK_VOXELS_SHELLS_H

#include "voxels/gradient.h"

#define LK_PI 3.14159265f

typedef struct __attribute__((aligned(16))) {
    float of[4]; /* red, green, blue, density */
} lk_element;

/* atan2, within 3e-7, from Abramowitz and Stegun's 4.4.49. libm's is several times slower. */
LK_INLINE float lk_angle(float y, float x) {
    const bool steep = fabsf(y) > fabsf(x);
    const float larger = steep ? fabsf(y) : fabsf(x), smaller = steep ? fabsf(x) : fabsf(y);
    const float t = smaller * lk_inverse(lk_larger(larger, 1e-30f)), s = t * t;
    const float high =
        -0.0752896400f + s * (0.0429096138f + s * (-0.0161657367f + s * 0.0028662257f));
    const float low = 0.1999355085f + s * (-0.1420889944f + s * (0.1065626393f + s * high));
    const float octant = t * (1.0f + s * (-0.3333314528f + s * low));
    const float quadrant = steep ? 0.5f * LK_PI - octant : octant;
    return copysignf(x < 0.0f ? LK_PI - quadrant : quadrant, y);
}

/* The row of a texel that may be one past either side, or -1. */
LK_INLINE int lk_texel_row(const lk_background *background, int x, int y) {
    const int side = background->side;
    const int32_t link = background->links[(x < 2 * side ? x : 0) * side + (y < side ? y : 0)];
    return (uint32_t)link < (uint32_t)background->rows ? link : -1;
}

LK_INLINE lk_element lk_read_element(const lk_background *background, int row, int layer) {
    lk_element element = {{0.0f}};
    if (row >= 0) {
        const float *values = background->data + 4 * ((int64_t)row * background->layers + layer);
        if (lk_is_aligned(background->data, sizeof element)) {
            element = *(const lk_element *)values;
        } else {
            const lk_element scattered = {{values[0], values[1], values[2], values[3]}};
            element = scattered;
        }
    }
    return element;
}

/* A place among the texels of a layer. Tap 2i + j is i further in x and j in y. */
typedef struct {
    int rows[4];
    float fraction[2];
} lk_taps;

LK_INLINE lk_taps lk_taps_at(const lk_background *background, float x, float y) {
    const int side = background->side;
    const int low_x = lk_min((int)lk_clamp(x, 0.0f, 2.0f * (float)side), 2 * side - 1);
    const int low_y = lk_min((int)lk_clamp(y, 0.0f, (float)side), side - 1);
    lk_taps taps = {{0}, {x - (float)low_x, y - (float)low_y}};
    LK_UNROLL
    for (int tap = 0; tap < 4; tap++) {
        taps.rows[tap] = lk_texel_row(background, low_x + tap / 2, low_y + tap % 2);
    }
    return taps;
}

LK_INLINE float lk_tap_share(const lk_taps *taps, int tap, int axis) {
    return (axis ? tap % 2 : tap / 2) ? taps->fraction[axis] : 1.0f - taps->fraction[axis];
}

LK_INLINE float lk_tap_weight(const lk_taps *taps, int tap) {
    return lk_tap_share(taps, tap, 0) * lk_tap_share(taps, tap, 1);
}

/* A ray in the unit sphere's coordinates, and its latest sample. */
typedef struct {
    float nearest[3], direction[3]; /* its point closest to the middle; unit */
    float miss;                     /* the distance of that point */
    float length;                   /* in the world, of a unit along it */
    int count, next;                /* spheres */
    float closeness;                /* 1 / radius, of the last sphere, or where it starts */
    bool started;                   /* it has crossed a sphere */
    float color[3], light;          /* sums, this sample included */

    float toward[3]; /* the unit vector to the sample */
    lk_taps taps;
    int layer;
    float deeper; /* the share of the layer after that */
    float span;   /* of closeness, since the sphere before */
    bool first;   /* there was none before */
    lk_sample sample;
} lk_shell_walk;

LK_INLINE lk_shell_walk lk_start_shells(const lk_background *background, const lk_march *march,
                                        const lk_line *line, float light) {
    const lk_line placed = lk_place_line(&background->frame, line);
    lk_shell_walk walk = {{0.0f}};
    walk.length = 1.0f / lk_norm(placed.direction);
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        walk.direction[a] = placed.direction[a] * walk.length;
    }
    const float along = lk_dot3(placed.origin, walk.direction);
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        walk.nearest[a] = lk_fma(-along, walk.direction[a], placed.origin[a]);
    }
    walk.miss = lk_norm(walk.nearest);
    walk.closeness = 1.0f / lk_larger(walk.miss + 1e-3f, 1.0f);
    const bool passes = light > 0.0f && lk_is_finite(along) && lk_is_finite(walk.miss);
    walk.count = passes ? (int)((float)background->layers / march->step_size) + 2 : 0;
    walk.light = light;
    return walk;
}

LK_INLINE lk_element lk_between_layers(const lk_background *background, const lk_shell_walk *walk,
                                       int tap) {
    lk_element value = lk_read_element(background, walk->taps.rows[tap], walk->layer);
    const lk_element next = lk_read_element(background, walk->taps.rows[tap], walk->layer + 1);
    LK_UNROLL
    for (int c = 0; c < 4; c++) {
        value.of[c] = lk_fma(walk->deeper, next.of[c] - value.of[c], value.of[c]);
    }
    return value;
}

/* Blends the next sample with a positive density, if there is one. */
LK_INLINE bool lk_walk_shells(const lk_background *background, const lk_march *march,
                              lk_shell_walk *walk) {
    const float side = (float)background->side, layers = (float)background->layers;
    while (walk->next < walk->count) {
        const float outward = ((float)walk->next++ + 0.5f) / (float)walk->count;
        const float closeness = 1.0f - outward, sine = closeness * walk->miss;
        if (closeness > walk->closeness) {
            continue;
        }
        walk->span = walk->closeness - closeness;
        walk->closeness = closeness;
        walk->first = !walk->started;
        walk->started = true;
        const float cosine = lk_sqrt(lk_larger(1.0f - sine * sine, 0.0f));
        float *v = walk->toward;
        LK_UNROLL
        for (int a = 0; a < 3; a++) {
            v[a] = closeness * walk->nearest[a] + cosine * walk->direction[a];
        }
        const float latitude = lk_angle(v[1], lk_sqrt(v[0] * v[0] + v[2] * v[2]));
        walk->taps = lk_taps_at(background, side * (1.0f + lk_angle(v[0], v[2]) * (1.0f / LK_PI)),
                                side * (0.5f - latitude * (1.0f / LK_PI)));
        const float depth = lk_clamp(outward * layers - 0.5f, 0.0f, layers - 1.0f);
        walk->layer = lk_min((int)depth, background->layers - 2);
        walk->deeper = depth - (float)walk->layer;
        float sums[4] = {0.0f};
        LK_UNROLL
        for (int tap = 0; tap < 4; tap++) {
            const lk_element value = lk_between_layers(background, walk, tap);
            LK_UNROLL
            for (int c = 0; c < 4; c++) {
                sums[c] = lk_fma(lk_tap_weight(&walk->taps, tap), value.of[c], sums[c]);
            }
        }
        if (sums[3] > 0.0f) {
            lk_sample *sample = &walk->sample;
            sample->sigma = sums[3];
            sample->passes = lk_transmittance(sums[3], walk->length * walk->span);
            sample->before = walk->light;
            LK_UNROLL
            for (int c = 0; c < 3; c++) {
                sample->color[c] = lk_fma(LK_SH_0, sums[c], 0.5f);
                walk->color[c] += lk_weight(sample) * lk_larger(sample->color[c], 0.0f);
            }
            walk->light *= sample->passes;
            walk->next = walk->light < march->stop_threshold ? walk->count : walk->next;
            return true;
        }
    }
    return false;
}

/* What reaches the eye from behind the grid, the plain colour included. Returns its sparsity. */
LK_INLINE float lk_see_shells(const lk_background *background, const lk_march *march,
                              lk_shell_walk walk, bool sparsity, float color[3]) {
    float sum = 0.0f;
    while (lk_walk_shells(background, march, &walk)) {
        sum += sparsity ? log1pf(2.0f * walk.sample.sigma * walk.sample.sigma) : 0.0f;
    }
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        color[c] = lk_fma(walk.light, march->background[c], walk.color[c]);
    }
    return sum;
}

/* Gives the gradient of the sample's four values, and returns that of its optical depth. `seen`
   is from lk_see_shells. */
LK_INLINE float lk_shell_gradient(const lk_shell_walk *walk, const float seen[3],
                                  const float from_color[3], float from_sparsity, float terms[4]) {
    const lk_sample *sample = &walk->sample;
    float thickness = 0.0f;
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        const float behind = seen[c] - walk->color[c];
        thickness += from_color[c] * (walk->light * lk_larger(sample->color[c], 0.0f) - behind);
        terms[c] = sample->color[c] >= 0.0f ? LK_SH_0 * lk_weight(sample) * from_color[c] : 0.0f;
    }
    terms[3] =
        walk->length * walk->span * thickness + from_sparsity * lk_sparsity_slope(sample->sigma);
    return thickness;
}

/* Gradients of a walk's first fields, as sums over its samples. */
typedef struct {
    float nearest[3], direction[3], length;
} lk_shell_pulls;

LK_INLINE void lk_add_shell_pulls(const lk_background *background, const lk_shell_walk *walk,
                                  const float terms[4], float thickness, lk_shell_pulls *to) {
    float to_x = 0.0f, to_y = 0.0f;
    LK_UNROLL
    for (int tap = 0; tap < 4; tap++) {
        const lk_element value = lk_between_layers(background, walk, tap);
        const float pull = lk_dot3(value.of, terms) + value.of[3] * terms[3];
        to_x += (tap / 2 ? pull : -pull) * lk_tap_share(&walk->taps, tap, 1);
        to_y += (tap % 2 ? pull : -pull) * lk_tap_share(&walk->taps, tap, 0);
    }
    const float *v = walk->toward, texels = (float)background->side / LK_PI; /* in a radian */
    const float ring = lk_larger(v[0] * v[0] + v[2] * v[2], 1e-12f); /* finite at the poles */
    const float to_v[3] = {texels * to_x * v[2] / ring, -texels * to_y * lk_inverse_sqrt(ring),
                           -texels * to_x * v[0] / ring};
    const float cosine = lk_larger(lk_dot3(v, walk->direction), 1e-6f), rho = walk->closeness;
    const float to_span = walk->sample.sigma * thickness;
    float inward = lk_dot3(to_v, walk->direction) * rho * rho / cosine;
    if (walk->first && walk->miss + 1e-3f > 1.0f) {
        inward += to_span * walk->length * (rho + walk->span) * (rho + walk->span) / walk->miss;
    }
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        to->nearest[a] += rho * to_v[a] - inward * walk->nearest[a];
        to->direction[a] += cosine * to_v[a];
    }
    to->length += to_span * walk->span;
}

/* The backward pass of lk_start_shells. */
LK_INLINE lk_line lk_start_shells_backward(const lk_background *background, const lk_line *line,
                                           const lk_shell_walk *walk, const lk_shell_pulls *from) {
    const lk_line placed = lk_place_line(&background->frame, line);
    const float *e = walk->direction;
    const float along = lk_dot3(placed.origin, e), slide = lk_dot3(from->nearest, e);
    lk_line to;
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        to.origin[a] = from->nearest[a] - slide * e[a];
        to.direction[a] = from->direction[a] - along * from->nearest[a] - slide * placed.origin[a];
    }
    lk_normalize_backward(placed.direction, to.direction);
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        to.direction[a] -= from->length * walk->length * walk->length * e[a];
    }
    return lk_place_line_backward(&background->frame, line, &to);
}

#endif
