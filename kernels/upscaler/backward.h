/* From the features' gradient to those of the history and the state. An item is a position: it
   reads again what its features came from, and adds to those pixels. Only backward.cu and
   backward_cpu.c include it. */
#include "upscaler/math.h"

LK_INLINE void lk_scatter(float *plane, int width, lk_footprint at, lk_texel gradient, int channels,
                          lk_row_locks *locks) {
    LK_UNROLL
    for (int corner = 0; corner < 4; corner++) {
        const float weight = lk_corner_weight(at, corner);
        const int row = lk_corner_y(at, corner), lock = row * 65; /* a cache line apart */
        float *pixel = &plane[4 * ((int64_t)row * width + lk_corner_x(at, corner))];
        if (weight > 0.0f) {
            lk_lock_row(locks, lock);
            for (int c = 0; c < channels; c++) {
                lk_add_in_row(&pixel[c], weight * gradient.v[c]);
            }
            lk_unlock_row(locks, lock);
        }
    }
}

LK_INLINE void lk_backward_item(const lk_features_backward_args *args, int index, lk_share share) {
    const lk_frame_inputs *inputs = &args->inputs;
    const lk_moment now = lk_read_moment(&inputs->scalars);
    const int width = inputs->axes[0].padded_size;
    const lk_position at = lk_locate(inputs, index % width, index / width, false);
    const float *slots = &args->features[(int64_t)index * LK_SLOTS];
    LK_UNROLL
    for (int k = 0; k < LK_HISTORIES; k++) {
        bool inside;
        const lk_footprint footprint = lk_history_footprint(inputs, &now, &at, k, &inside);
        if (!inside) {
            continue;
        }
        lk_texel history = lk_bilinear(&inputs->history, footprint, 4, false);
        for (int c = 0; c < 3; c++) {
            history.v[c] = slots[lk_slot_of(LK_AT_HISTORY + 3 * k + c)] *
                           lk_history_slope(history.v[c], now.exposure_ratio, inputs->ldr);
        }
        lk_scatter(args->history, inputs->axes[0].history_size, footprint, history, 3, share.locks);
        if (k == 0) {
            const lk_footprint previous = lk_previous_footprint(inputs, &now, &at);
            lk_texel state = lk_bilinear(&inputs->state, previous, 4, false);
            for (int c = 0; c < 4; c++) {
                state.v[c] = lk_is_finite(state.v[c]) ? slots[lk_slot_of(LK_AT_STATE + c)] : 0.0f;
            }
            lk_scatter(args->state, inputs->axes[0].size, previous, state, 4, share.locks);
        }
    }
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each build includes this once
LK_ITEM_KERNEL(lk_features_backward, lk_features_backward_args, lk_backward_item, 1, 8192)
