/* The item kernels of a background: what rays see of it, its total variation, and resampling. */
#ifndef LK_VOXELS_BACKGROUND_H
#define LK_VOXELS_BACKGROUND_H

#include "voxels/shells.h"
#include "voxels/updates.h"

LK_INLINE void lk_backdrop_item(const lk_backdrop_args *args, int index, lk_share share) {
    (void)share;
    const lk_rays_args *rays = &args->rays;
    const lk_background *background = &rays->grid.background;
    const int width = args->view.width;
    const lk_line line = rays->origins ? lk_listed_line(rays, index)
                                       : lk_pixel_line(&args->view, index % width, index / width);
    const lk_results *out = &rays->results;
    float seen[3];
    const float sparsity =
        lk_see_shells(background, &rays->march,
                      lk_start_shells(background, &rays->march, &line, 1.0f - out->alpha[index]),
                      out->sparsity, seen);
    LK_UNROLL
    for (int c = 0; c < 3; c++) {
        out->color[(int64_t)3 * index + c] += seen[c];
    }
    if (out->sparsity) {
        out->sparsity[index] += sparsity;
    }
}

LK_INLINE void lk_backdrop_backward_item(const lk_backdrop_args *args, int index, lk_share share) {
    const lk_rays_args *rays = &args->rays;
    const lk_background *background = &rays->grid.background;
    const lk_line line = lk_listed_line(rays, index);
    const lk_demand demand = lk_demand_of(rays, index);
    lk_shell_walk walk =
        lk_start_shells(background, &rays->march, &line, 1.0f - rays->results.alpha[index]);
    float seen[3];
    lk_see_shells(background, &rays->march, walk, false, seen);
    lk_shell_pulls pulls = {{0.0f}};
    while (lk_walk_shells(background, &rays->march, &walk)) {
        float terms[4];
        const float thickness =
            lk_shell_gradient(&walk, seen, demand.color, demand.sparsity, terms);
        if (rays->to_origins) {
            lk_add_shell_pulls(background, &walk, terms, thickness, &pulls);
        }
        LK_UNROLL
        for (int tap = 0; tap < 4; tap++) {
            const int row = walk.taps.rows[tap];
            if (row < 0 || !rays->to_background) {
                continue;
            }
            float *to = rays->to_background + 4 * ((int64_t)row * background->layers + walk.layer);
            const float weight = lk_tap_weight(&walk.taps, tap);
            lk_lock_row(share.locks, row);
            LK_UNROLL
            for (int i = 0; i < 8; i++) {
                lk_add_in_row(to + i,
                              weight * (i < 4 ? 1.0f - walk.deeper : walk.deeper) * terms[i % 4]);
            }
            lk_unlock_row(share.locks, row);
        }
    }
    if (rays->to_origins && walk.count) {
        const lk_line to = lk_start_shells_backward(background, &line, &walk, &pulls);
        LK_UNROLL
        for (int a = 0; a < 3; a++) {
            rays->to_origins[(int64_t)3 * index + a] += to.origin[a];
            rays->to_directions[(int64_t)3 * index + a] += to.direction[a];
        }
    }
}

/* One term of the total variation: the next element along each axis, then a cell's own. */
typedef struct {
    int rows[4]; /* -1 for one that receives nothing */
    int elements[4];
    float gradients[4][4];
} lk_shell_variation;

/* `weights` and `epsilons` are for colour, then density. */
LK_INLINE lk_shell_variation lk_vary_shells(const lk_background *background, int texel, int layer,
                                            const float weights[2], const float epsilons[2]) {
    const int x = texel / background->side, y = texel % background->side;
    const bool last = layer == background->layers - 1;
    const float sides[3] = {2.0f * (float)background->side, (float)background->side,
                            (float)background->layers};
    lk_shell_variation term;
    lk_element values[4];
    LK_UNROLL
    for (int i = 0; i < 4; i++) {
        term.rows[i] = i == 2 && last ? -1 : lk_texel_row(background, x + (i == 0), y + (i == 1));
        term.elements[i] = term.rows[i] * background->layers + layer + (i == 2);
        values[i] = lk_read_element(background, term.rows[i], layer + (i == 2));
    }
    LK_UNROLL
    for (int c = 0; c < 4; c++) {
        float steps[3];
        LK_UNROLL
        for (int a = 0; a < 3; a++) {
            steps[a] = a == 2 && last && c < 3 ? 0.0f : values[a].of[c] - values[3].of[c];
        }
        const float scale =
            weights[c == 3] / 256.0f * lk_inverse_sqrt(epsilons[c == 3] + lk_dot3(steps, steps));
        term.gradients[3][c] = 0.0f;
        LK_UNROLL
        for (int a = 0; a < 3; a++) {
            term.gradients[a][c] = scale * sides[a] * steps[a];
            term.gradients[3][c] -= term.gradients[a][c];
        }
    }
    return term;
}

LK_INLINE void lk_background_variation_item(const lk_background_variation_args *args, int index,
                                            lk_share share) {
    const lk_background *background = &args->background;
    const int64_t cell = args->wide_cells ? ((const int64_t *)args->cells)[index]
                                          : ((const int32_t *)args->cells)[index];
    const int64_t texel = cell / background->layers;
    if (cell < 0 || texel >= (int64_t)2 * background->side * background->side) {
        return;
    }
    const float count = (float)args->items.count;
    const float weights[2] = {args->color_weight / count, args->density_weight / count};
    const float epsilons[2] = {LK_VARIATION_EPSILON, LK_VARIATION_EPSILON};
    const lk_shell_variation term = lk_vary_shells(
        background, (int)texel, (int)(cell - texel * background->layers), weights, epsilons);
    LK_UNROLL
    for (int i = 0; i < 4; i++) {
        if (term.rows[i] >= 0) {
            lk_lock_row(share.locks, term.rows[i]);
            LK_UNROLL
            for (int c = 0; c < 4; c++) {
                lk_add_in_row(args->to_data + (int64_t)4 * term.elements[i] + c,
                              term.gradients[i][c]);
            }
            lk_unlock_row(share.locks, term.rows[i]);
        }
    }
}

LK_INLINE void lk_background_sample_item(const lk_background_sample_args *args, int index,
                                         lk_share share) {
    const lk_background *background = &args->background;
    const int texel = args->texels ? args->texels[index] : index;
    const int x = texel / args->side, y = texel % args->side;
    const float ratio = (float)background->side / (float)args->side;
    const lk_taps taps = lk_taps_at(background, (float)x * ratio, (float)y * ratio);
    float peak = -INFINITY;
    for (int layer = share.first; layer < background->layers; layer += share.stride) {
        float sums[4] = {0.0f};
        LK_UNROLL
        for (int tap = 0; tap < 4; tap++) {
            const lk_element value = lk_read_element(background, taps.rows[tap], layer);
            LK_UNROLL
            for (int c = 0; c < 4; c++) {
                sums[c] = lk_fma(lk_tap_weight(&taps, tap), value.of[c], sums[c]);
            }
        }
        peak = lk_larger(peak, sums[3]);
        LK_UNROLL
        for (int c = 0; c < 4; c++) {
            if (args->data) {
                args->data[4 * ((int64_t)index * background->layers + layer) + c] = sums[c];
            }
        }
    }
    if (args->links && (uint32_t)texel < 2u * args->side * args->side) {
        args->links[texel] = args->data ? index : -1;
    }
    if (args->peaks) {
        args->peaks[index] = peak;
    }
}

#endif
