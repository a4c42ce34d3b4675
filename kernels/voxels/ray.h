/* A ray through a grid: its samples, which of them can be skipped, and how they are blended. */
#ifndef LK_VOXELS_RAY_H
#define LK_VOXELS_RAY_H

#include "voxels/blocks.h"
#include "voxels/frustum.h"

#define LK_LOG2_E 1.44269504f

enum { LK_MAX_SAMPLES = 1 << 22 }; /* the longest diagonal at the shortest step is below it */

/* Samples are counted from the first, so an eye far from the grid costs them no precision. */
typedef struct {
    float start[3], step[3]; /* in grid coordinates */
    float direction[3];      /* unit, in the world */
    float near, length;      /* world distances: to the first sample, and between samples */
    int count;               /* 0 for a ray that misses, or is not finite */
    int entry_axis;          /* of the face that it enters by, or -1 if it starts at near_clip */
} lk_ray;

/* For a line in the coordinates of the grid's box. */
LK_INLINE lk_ray lk_enter_box(const lk_grid *grid, float step_size, float near_clip,
                              const lk_line *line) {
    const float *origin = line->origin, *direction = line->direction;
    lk_ray ray;
    const float norm = lk_norm(direction);
    float eye[3], velocity[3], far = INFINITY;
    bool hits = true;
    ray.near = near_clip;
    ray.entry_axis = -1;
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        ray.direction[a] = direction[a] / norm;
        eye[a] = lk_to_grid(grid, a, origin[a]);
        velocity[a] = ray.direction[a] * grid->scale[a];
        const float low = -0.5f - eye[a], high = (float)grid->shape.side[a] - 0.5f - eye[a];
        hits &= lk_is_finite(eye[a]) && lk_is_finite(velocity[a]);
        if (velocity[a] == 0.0f) {
            hits &= low <= 0.0f && high >= 0.0f;
        } else {
            const float enters = (velocity[a] > 0.0f ? low : high) / velocity[a];
            const float leaves = (velocity[a] > 0.0f ? high : low) / velocity[a];
            ray.entry_axis = enters > ray.near ? a : ray.entry_axis;
            ray.near = enters > ray.near ? enters : ray.near;
            far = leaves < far ? leaves : far;
        }
    }
    ray.length = step_size / lk_norm(velocity);
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        ray.start[a] = lk_fma(ray.near, velocity[a], eye[a]);
        ray.step[a] = velocity[a] * ray.length;
    }
    const float steps = (far - ray.near) / ray.length;
    ray.count = hits && steps >= 0.0f && steps < LK_MAX_SAMPLES ? (int)steps + 1 : 0;
    return ray;
}

LK_INLINE lk_ray lk_cast(const lk_grid *grid, const lk_march *march, const lk_line *line) {
    const bool projected = lk_faces_forward(grid);
    const lk_line own =
        projected ? lk_project_line(&grid->frustum, march->near_clip, line).line : *line;
    return lk_enter_box(grid, march->step_size, projected ? 0.0f : march->near_clip, &own);
}

LK_INLINE lk_cell lk_cell_of(const lk_grid *grid, const lk_ray *ray, int index) {
    float position[3];
    for (int a = 0; a < 3; a++) {
        position[a] = lk_fma((float)index, ray->step[a], ray->start[a]);
    }
    return lk_cell_at(grid->shape, position);
}

/* How many samples, from the one in `cell` on, are sure to be empty. */
LK_INLINE int lk_empty_samples(const lk_grid *grid, const lk_ray *ray, const lk_cell *cell) {
    const int *low = cell->low;
    const int block =
        lk_offset(lk_coarser(grid->shape, LK_BLOCK_LEVEL), low[0] >> 2, low[1] >> 2, low[2] >> 2);
    const int32_t code = grid->occupancy.distance[block];
    if (code >= 0) {
        const int bit = (low[0] & 3) << 4 | (low[1] & 3) << 2 | (low[2] & 3);
        return !(grid->occupancy.cells[block] >> bit & 1);
    }
    /* Cells are empty this far from the block's middle. The margin covers rounding. */
    const float reach = -4.0f * (float)code - 2.02f;
    float steps = LK_MAX_SAMPLES;
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        const float off_middle = cell->position[a] - (float)((low[a] & ~3) + 2);
        const float room = reach - (ray->step[a] < 0.0f ? -off_middle : off_middle);
        const float along = room * lk_inverse(fabsf(ray->step[a]));
        steps = along < steps ? along : steps;
    }
    return (int)lk_larger(steps, 0.0f) + 1;
}

/* The first sample from `index` on that may not be empty, with its cell; or at least ray->count. */
LK_INLINE int lk_next_sample(const lk_grid *grid, const lk_ray *ray, int index, lk_cell *cell) {
    while (index < ray->count) {
        *cell = lk_cell_of(grid, ray, index);
        const int empty = lk_empty_samples(grid, ray, cell);
        if (empty == 0) {
            break;
        }
        index += empty;
    }
    return index;
}

LK_INLINE float lk_transmittance(float density, float length) {
    return lk_exp2(-LK_LOG2_E * density * length);
}

/* A sample whose density passed the threshold. */
typedef struct {
    int index;
    bool opaque; /* the rule for the last sample applies */
    float sigma;
    float passes, depth_passes; /* shares of the light that cross it; depth ignores that rule */
    float color[3];             /* not yet clamped */
    float before;               /* the light that reaches it */
} lk_sample;

LK_INLINE lk_sample lk_absorb(const lk_march *march, const lk_ray *ray, int index, float sigma) {
    lk_sample sample = {index, march->last_sample_opaque && index == ray->count - 1, sigma};
    sample.depth_passes = lk_transmittance(sigma, ray->length);
    sample.passes = sample.opaque ? lk_transmittance(sigma, 1e9f) : sample.depth_passes;
    return sample;
}

LK_INLINE float lk_weight(const lk_sample *sample) {
    return sample->before * (1.0f - sample->passes);
}

LK_INLINE float lk_depth_weight(const lk_sample *sample) {
    return sample->before * (1.0f - sample->depth_passes);
}

LK_INLINE float lk_distance(const lk_ray *ray, const lk_sample *sample) {
    return lk_fma((float)sample->index, ray->length, ray->near);
}

/* Sums over the samples so far. */
typedef struct {
    float color[3], depth;
    float light; /* that is left */
    float sparsity;
    float spread; /* see lk_spread_integral */
} lk_sums;

/* The spread of a ray's weights is 2 times the integral of T (1 - T) over its distance, where T is
   the light left. Its derivative by a sample's optical depth is thus -2 times the integral of this
   function from that sample on. */
LK_INLINE float lk_spread_slope(float light) {
    return light * (1.0f - 2.0f * light);
}

/* That integral, in samples, from the first up to `index`, which `sums` have reached. */
LK_INLINE float lk_spread_integral(const lk_sums *sums, int index) {
    return lk_fma((float)index, lk_spread_slope(sums->light), sums->spread);
}

LK_INLINE lk_sums lk_no_sums(void) {
    const lk_sums sums = {{0.0f, 0.0f, 0.0f}, 0.0f, 1.0f, 0.0f, 0.0f};
    return sums;
}

LK_INLINE void lk_blend(lk_sums *sums, const lk_ray *ray, const lk_sample *sample, bool sparsity) {
    for (int c = 0; c < 3; c++) {
        sums->color[c] += lk_weight(sample) * lk_larger(sample->color[c], 0.0f);
    }
    sums->depth += lk_depth_weight(sample) * lk_distance(ray, sample);
    sums->light = sample->before * sample->passes;
    sums->spread +=
        (float)sample->index * (lk_spread_slope(sample->before) - lk_spread_slope(sums->light));
    if (sparsity) {
        sums->sparsity += log1pf(2.0f * sample->sigma * sample->sigma);
    }
}

LK_INLINE void lk_finish(lk_sums *sums, const lk_march *march) {
    sums->light = sums->light < march->stop_threshold ? 0.0f : sums->light;
    for (int c = 0; c < 3; c++) {
        sums->color[c] += sums->light * march->background[c];
    }
}

/* `line` is what the ray was cast from. */
LK_INLINE void lk_store_sums(const lk_grid *grid, const lk_march *march, const lk_line *line,
                             const lk_sums *sums, const lk_results *results, int64_t ray) {
    float depth = sums->depth;
    if (lk_faces_forward(grid)) {
        const lk_projected projected = lk_project_line(&grid->frustum, march->near_clip, line);
        depth = lk_world_depth(&projected, depth, 1.0f - sums->light);
    }
    for (int c = 0; c < 3; c++) {
        results->color[3 * ray + c] = sums->color[c];
    }
    results->depth[ray] = depth;
    results->alpha[ray] = 1.0f - sums->light;
    if (results->sparsity) {
        results->sparsity[ray] = sums->sparsity;
    }
}

#endif
