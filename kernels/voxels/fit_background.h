/* What a fitting step does for a background. Its rays are many to a texel and few to a layer, so it
   has a plain buffer of gradients rather than lists. The buffer holds integers, whose sums do not
   depend on their order. Densities are per radius of the unit sphere there, to suit any world. */
#ifndef LK_VOXELS_FIT_BACKGROUND_H
#define LK_VOXELS_FIT_BACKGROUND_H

#include "voxels/background.h"
#include "voxels/fit.h"

#define LK_BACKGROUND_UNIT 0x1p36f /* of one ray's gradient; 2^24 rays of 7 still fit */

LK_INLINE int64_t lk_background_count(float gradient) {
    return (int64_t)(lk_clamp(gradient, -0x1p24f, 0x1p24f) * LK_BACKGROUND_UNIT);
}

/* Adds a ray's gradient. `walk` has not begun, and `seen` is what it will see. */
LK_INLINE void lk_teach_background(const lk_voxel_step *step, const lk_march *march,
                                   lk_shell_walk *walk, const float seen[3], const float errors[3],
                                   lk_row_locks *locks) {
    const lk_voxel_fit_args *call = &step->call;
    const lk_background *background = &call->grid.background;
    while (lk_walk_shells(background, march, walk)) {
        float terms[4];
        lk_shell_gradient(walk, seen, errors, 1.5f * (float)call->rays * call->sparsity, terms);
        terms[3] /= call->background.radius;
        LK_UNROLL
        for (int tap = 0; tap < 4; tap++) {
            const int row = walk->taps.rows[tap];
            if (row < 0) {
                continue;
            }
            int64_t *to =
                step->to_background + 4 * ((int64_t)row * background->layers + walk->layer);
            const float weight = lk_tap_weight(&walk->taps, tap);
            lk_lock_row(locks, row);
            LK_UNROLL
            for (int i = 0; i < 8; i++) {
                const float share = weight * (i < 4 ? 1.0f - walk->deeper : walk->deeper);
                lk_count_in_row(to + i, lk_background_count(share * terms[i % 4]));
            }
            lk_unlock_row(locks, row);
        }
    }
}

/* An item is an element of the step's run of rows. */
LK_INLINE void lk_smooth_background_item(const lk_voxel_step *step, int index, lk_share share) {
    const lk_voxel_fit_args *call = &step->call;
    const lk_background *background = &call->grid.background;
    const uint32_t texel =
        call->background.texels[step->first_smoothed + index / background->layers];
    if (lk_overflowed(step, step->index) || texel >= 2u * background->side * background->side) {
        return;
    }
    const float rays = 1.5f * (float)call->rays, radius = call->background.radius;
    const float weights[2] = {rays * call->background.color_variation,
                              rays * call->background.density_variation};
    const float epsilons[2] = {LK_VARIATION_EPSILON, LK_VARIATION_EPSILON / radius / radius};
    const lk_shell_variation term =
        lk_vary_shells(background, (int)texel, index % background->layers, weights, epsilons);
    LK_UNROLL
    for (int i = 0; i < 4; i++) {
        if (term.rows[i] >= 0) {
            lk_lock_row(share.locks, term.rows[i]);
            LK_UNROLL
            for (int c = 0; c < 4; c++) {
                lk_count_in_row(step->to_background + (int64_t)4 * term.elements[i] + c,
                                lk_background_count(term.gradients[i][c]));
            }
            lk_unlock_row(share.locks, term.rows[i]);
        }
    }
}

typedef struct __attribute__((aligned(32))) {
    int64_t of[4];
} lk_element_counts;

/* RMSProp for an element that has any gradient. Its colours share a moment. */
LK_INLINE void lk_update_background_item(const lk_voxel_step *step, int index, lk_share share) {
    (void)share;
    const lk_voxel_fit_args *call = &step->call;
    lk_element_counts *stored = (lk_element_counts *)step->to_background + index;
    const lk_element_counts counts = *stored, none = {{0}};
    if (!(counts.of[0] | counts.of[1] | counts.of[2] | counts.of[3])) {
        return;
    }
    *stored = none;
    float gradient[4];
    LK_UNROLL
    for (int c = 0; c < 4; c++) {
        gradient[c] = (float)counts.of[c] / (1.5f * LK_BACKGROUND_UNIT * (float)call->rays);
    }
    const lk_background_fit *own = &call->background;
    lk_element *values = (lk_element *)call->grid.background.data + index, value = *values;
    float *moments = own->moments + (int64_t)2 * index;
    const float color = step->rates.background_color_rate *
                        lk_rmsprop_scale(&moments[0], lk_dot3(gradient, gradient) / 3.0f,
                                         call->decay, own->epsilon);
    const float layers = (float)call->grid.background.layers;
    const float depth = lk_clamp(fabsf(value.of[3]) * own->radius / layers, 0.0f, 8.0f);
    const float density = step->rates.background_density_rate * lk_fma(call->growth, depth, 1.0f) *
                          lk_rmsprop_scale(&moments[1], gradient[3] * gradient[3], call->decay,
                                           own->epsilon / layers);
    LK_UNROLL
    for (int c = 0; c < 4; c++) {
        value.of[c] -= (c < 3 ? color : density) * gradient[c];
    }
    *values = value;
}

#endif
