/* The gradient of a ray's results, for its samples and for the ray itself. */
#ifndef LK_VOXELS_GRADIENT_H
#define LK_VOXELS_GRADIENT_H

#include "voxels/ray.h"

/* The derivative of log T + log(1 - T + 0.001) by optical depth, where T is the light left. */
LK_INLINE float lk_beta_slope(float light) {
    return light / (1.0f - light + 1e-3f) - 1.0f;
}

LK_INLINE float lk_sparsity_slope(float sigma) {
    return 4.0f * sigma * lk_inverse(1.0f + 2.0f * sigma * sigma);
}

/* What a ray's loss asks of each of its samples. */
typedef struct {
    float color[3], depth, sparsity; /* gradients of the results */
    float thickness;                 /* of any sample's optical depth, through alpha and beta */
    float final_color[3], final_depth;
} lk_demand;

LK_INLINE lk_demand lk_demand_of(const lk_rays_args *args, int64_t ray) {
    const lk_results *from = &args->from;
    lk_demand demand;
    for (int c = 0; c < 3; c++) {
        const float color = demand.final_color[c] = args->results.color[3 * ray + c];
        const float error = args->target ? color - args->target[3 * ray + c] : 0.0f;
        demand.color[c] = (from->color ? from->color[3 * ray + c] : 0.0f) +
                          2.0f / 3.0f * error / (float)args->count;
    }
    demand.final_depth = args->results.depth[ray];
    demand.depth = from->depth ? from->depth[ray] : 0.0f;
    demand.sparsity = args->sparsity + (from->sparsity ? from->sparsity[ray] : 0.0f);
    const float light = 1.0f - args->results.alpha[ray];
    demand.thickness = (from->alpha ? from->alpha[ray] * light : 0.0f) +
                       args->beta / (float)args->count * lk_beta_slope(light);
    if (from->depth && lk_faces_forward(&args->grid)) {
        const lk_line line = lk_listed_line(args, ray);
        const lk_projected projected =
            lk_project_line(&args->grid.frustum, args->march.near_clip, &line);
        const lk_depth_slopes slopes =
            lk_world_depth_slopes(&projected, demand.final_depth, args->results.alpha[ray]);
        demand.final_depth = slopes.depth;
        demand.thickness += demand.depth * slopes.by_alpha * light;
        demand.depth *= slopes.by_depth;
    }
    return demand;
}

/* Gives terms 0 to 2, the gradient of a sample's colour, and 3, that of its density. `sums` include
   the sample. Returns the gradient of its optical depth. */
LK_INLINE float lk_sample_gradient(const lk_demand *demand, const lk_ray *ray,
                                   const lk_sample *sample, const lk_sums *sums, float terms[4]) {
    float thickness = demand->thickness;
    for (int c = 0; c < 3; c++) {
        const float behind = demand->final_color[c] - sums->color[c];
        thickness += demand->color[c] * (sums->light * lk_larger(sample->color[c], 0.0f) - behind);
        terms[c] = sample->color[c] >= 0.0f ? lk_weight(sample) * demand->color[c] : 0.0f;
    }
    const float own_depth = sample->before * sample->depth_passes * lk_distance(ray, sample);
    thickness = (sample->opaque ? 0.0f : thickness) +
                demand->depth * (own_depth - (demand->final_depth - sums->depth));
    terms[3] = ray->length * thickness + demand->sparsity * lk_sparsity_slope(sample->sigma);
    return thickness;
}

/* Gradients of an lk_ray's fields, as sums over its samples. */
enum {
    LK_TO_START = 0,
    LK_TO_STEP = 3,
    LK_TO_NEAR = 6,
    LK_TO_LENGTH = 7,
    LK_TO_BASIS = 8,
    LK_RAY_TERMS = LK_TO_BASIS + LK_MAX_BASIS
};

/* Adds all of a sample's share but that through the harmonics. `pulls` holds each corner's colour
   and density times the sample's terms. */
LK_INLINE void lk_add_ray_terms(const lk_grid *grid, const lk_demand *demand, const lk_cell *cell,
                                const lk_sample *sample, float thickness, const float pulls[8],
                                float to[LK_RAY_TERMS]) {
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        const float slope = lk_slope(grid->shape, cell, pulls, a);
        to[LK_TO_START + a] += slope;
        to[LK_TO_STEP + a] += (float)sample->index * slope;
    }
    const float to_distance = demand->depth * lk_depth_weight(sample);
    to[LK_TO_NEAR] += to_distance;
    to[LK_TO_LENGTH] += (float)sample->index * to_distance + sample->sigma * thickness;
}

/* The backward pass of lk_cast, for ray number `index` of the call. */
LK_INLINE void lk_cast_backward(const lk_rays_args *args, int64_t index, const lk_ray *ray,
                                const float from[LK_RAY_TERMS]) {
    const float *scale = args->grid.scale;
    float velocity[3], to_near = from[LK_TO_NEAR], to_length = from[LK_TO_LENGTH];
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        velocity[a] = ray->direction[a] * scale[a];
        to_near += from[LK_TO_START + a] * velocity[a];
        to_length += from[LK_TO_STEP + a] * velocity[a];
    }
    const float speed = lk_norm(velocity);
    lk_line to;
    lk_harmonics_backward(ray->direction, from + LK_TO_BASIS, to.direction);
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        const float to_eye =
            from[LK_TO_START + a] - (a == ray->entry_axis ? to_near / velocity[a] : 0.0f);
        const float to_step = from[LK_TO_STEP + a] - to_length * (velocity[a] / speed) / speed;
        to.origin[a] = scale[a] * to_eye;
        to.direction[a] += scale[a] * (ray->near * to_eye + ray->length * to_step);
    }
    const lk_line line = lk_listed_line(args, index);
    if (lk_faces_forward(&args->grid)) {
        const lk_frustum *frustum = &args->grid.frustum;
        const lk_projected projected = lk_project_line(frustum, args->march.near_clip, &line);
        const lk_depth_slopes slopes = lk_world_depth_slopes(&projected, args->results.depth[index],
                                                             args->results.alpha[index]);
        lk_normalize_backward(projected.line.direction, to.direction);
        to = lk_project_line_backward(frustum, &line, &projected, &to, &slopes,
                                      args->from.depth ? args->from.depth[index] : 0.0f);
    } else {
        lk_normalize_backward(line.direction, to.direction);
    }
    LK_UNROLL
    for (int a = 0; a < 3; a++) {
        args->to_origins[3 * index + a] = ray->count ? to.origin[a] : 0.0f;
        args->to_directions[3 * index + a] = ray->count ? to.direction[a] : 0.0f;
    }
}

#endif
