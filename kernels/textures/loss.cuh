/* The gradient at the network's output on the GPU: read from an image, or that of the training
   loss. */
#ifndef LK_TEXTURES_LOSS_CUH
#define LK_TEXTURES_LOSS_CUH

#include "textures/network.cuh"

namespace lk::textures {

/* This lane's part of a fine cell of an image, laid out as an output_fragment. It is loaded as
   stored and converted later, so that the forward pass hides the latency. */
class lane_samples {
  public:
    bool inside[2]; /* whether the upper and the lower texel lie in the image */

    __device__ lane_samples(const lk_image &image, const lk_mip &mip, int channels, int cell_x,
                            int cell_y) {
        const int x = cell_x * LK_FINE_CELL + lane_index() / 4 % LK_FINE_CELL;
        const int y = cell_y * LK_FINE_CELL + lane_index() / 16;
        inside[0] = x < mip.width && y < mip.height;
        inside[1] = x < mip.width && y + 2 < mip.height;
        const int64_t offset = lk_image_offset(&image, x, y, lane_index() % 4);
        if (image.dtype == LK_UINT8) {
            load<uint8_t>(image, channels, offset);
        } else if (image.dtype == LK_FLOAT32) {
            load<uint32_t>(image, channels, offset);
        } else {
            load<uint16_t>(image, channels, offset);
        }
    }

    /* 0 outside the image and past the last channel. */
    __device__ __forceinline__ void convert(output_fragment &to, lk_dtype dtype) const {
        if (dtype == LK_UINT8) {
            convert_as<LK_UINT8>(to);
        } else if (dtype == LK_UINT16) {
            convert_as<LK_UINT16>(to);
        } else if (dtype == LK_FLOAT16) {
            convert_as<LK_FLOAT16>(to);
        } else {
            convert_as<LK_FLOAT32>(to);
        }
    }

  private:
    uint32_t bits[OUTPUTS / 2];

    template <typename Stored>
    __device__ __forceinline__ void load(const lk_image &image, int channels, int64_t offset) {
        const Stored *upper = static_cast<const Stored *>(image.data) + offset;
#pragma unroll
        for (int slot = 0; slot < LANE_CHANNELS; slot++) {
            const bool exists = 4 * slot + lane_index() % 4 < channels;
            bits[output_index(slot, 0)] = (exists & inside[0]) ? __ldg(upper) : 0;
            bits[output_index(slot, 1)] =
                (exists & inside[1]) ? __ldg(upper + 2 * image.row_stride) : 0;
            upper += 4 * image.channel_stride;
        }
    }

    template <lk_dtype Type> __device__ __forceinline__ void convert_as(output_fragment &to) const {
#pragma unroll
        for (int i = 0; i < OUTPUTS / 2; i++) {
            to[i] = lk_sample_to_float(Type, bits[i]);
        }
    }
};

/* Whether the source is 0 in the mask channel, which one of the texel's four lanes holds. */
__device__ __forceinline__ bool is_masked(const output_fragment &source, int lower,
                                          int mask_channel) {
    int zeros = 0;
#pragma unroll
    for (int slot = 0; slot < LANE_CHANNELS; slot++) {
        zeros |= source[output_index(slot, lower)] == 0.0f ? 1 << slot : 0;
    }
    return (__shfl_sync(ALL_LANES, zeros, mask_channel % 4, 4) >> mask_channel / 4 & 1) != 0;
}

/* Replaces the source by the gradient of the training loss, and returns the squared error.
   `gains` is 0 past the last channel. */
__device__ __forceinline__ float loss_gradient(output_fragment &source,
                                               const output_fragment &outputs,
                                               const bool (&inside)[2], const network &net,
                                               const float *gains, const lk_loss &loss) {
    const int mask_channel = loss.mask_channel;
    bool shown[2] = {true, true};
    if (loss.ignore_masked) {
        shown[0] = !is_masked(source, 0, mask_channel);
        shown[1] = !is_masked(source, 1, mask_channel);
    }
    float squared_error = 0.0f;
#pragma unroll
    for (int slot = 0; slot < LANE_CHANNELS; slot++) {
        const int channel = 4 * slot + lane_index() % 4;
        const lk_channel_range range = range_of(net, channel);
        const float gain = gains[channel];
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const int i = output_index(slot, lower);
            /* & and |, as branches here would cost more than the arithmetic. */
            const bool counted =
                inside[lower] & (gain != 0.0f) & (shown[lower] | (channel == mask_channel));
            const float found = lk_training_error(outputs[i], range, source[i]);
            const float error = counted ? found : 0.0f;
            squared_error += error * error;
            float pull = error;
            if (slot == mask_channel >> 2) { /* the same in all lanes */
                const float mask_pull = lk_mask_pull(outputs[i], range, source[i], loss);
                pull = (counted & (channel == mask_channel)) ? mask_pull : error;
            }
            source[i] = pull * gain;
        }
    }
    return squared_error;
}

} // namespace lk::textures

#endif
