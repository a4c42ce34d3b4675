/* What the host works out once for a frame. */
#include "upscaler/upscaler.h"

#include <stdlib.h>

bool lk_is_packed(const lk_image *image, lk_dtype dtype, int channels) {
    const int bytes = lk_sample_bytes(dtype);
    return image->dtype == dtype && image->texel_stride == channels &&
           (channels == 1 || image->channel_stride == 1) && image->row_stride % channels == 0 &&
           lk_is_aligned(image->data, channels * bytes) &&
           llabs(image->row_stride) < INT32_MAX / LK_MAX_RENDER_SIDE;
}

void lk_prepare_inputs(lk_frame_inputs *inputs) {
    /* What a reset reads is never used, so any plane of the right shape can stand in. */
    const bool remembers = inputs->history.data;
    inputs->history = remembers ? inputs->history : inputs->color;
    inputs->state = inputs->state.data ? inputs->state : inputs->color;
    inputs->previous_motion =
        inputs->previous_motion.data ? inputs->previous_motion : inputs->motion;
    for (int i = 0; i < 2; i++) {
        lk_frame_axis *axis = &inputs->axes[i];
        axis->history_size = remembers ? axis->history_size : axis->size;
        const double size = axis->size, scale = axis->output_size / size;
        axis->padded_size = lk_ceil_div(axis->size, LK_PADDING) * LK_PADDING;
        axis->inverse_size = (float)(1 / size);
        axis->scale = (float)scale;
        axis->inverse_scale = (float)(1 / scale);
        axis->history_per_pixel = (float)(axis->history_size / size);
        axis->history_per_output_pixel = (float)((double)axis->history_size / axis->output_size);
        axis->change_scale = (float)(inputs->change_scale * 540.0 / inputs->axes[1].size / scale);
    }
    inputs->packed = lk_is_packed(&inputs->color, LK_FLOAT16, 4) &&
                     lk_is_packed(&inputs->depth, LK_FLOAT32, 1) &&
                     lk_is_packed(&inputs->motion, LK_FLOAT16, 2) &&
                     lk_is_packed(&inputs->history, LK_FLOAT16, 4) &&
                     lk_is_packed(&inputs->state, LK_FLOAT16, 4) &&
                     lk_is_packed(&inputs->previous_motion, LK_FLOAT16, 2);
}
