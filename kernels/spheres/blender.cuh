/* One pixel's blend on the GPU, in a lane's registers. */
#ifndef LK_SPHERES_BLENDER_CUH
#define LK_SPHERES_BLENDER_CUH

#include "spheres/device.cuh"

namespace lk {

constexpr int LIST = 5;           /* hits tracked in one pass; Pulsar's default */
constexpr float HEADROOM = 20.0f; /* how many times a weight may double past 1 */

/* `Extras` adds tracking, counting and the limit on hits. */
template <int Channels, bool Extras> struct blender {
    static constexpr int QUADS = (Channels + 4) / 4; /* a sphere's distance, then its features */

    lk_lens lens;
    lk_ray ray;
    /* Weights are relative to `anchor`, which follows the top score only when they grow large. */
    float anchor, top, total, depth, sums[Channels];
    int hits;
    float largest_key;
    uint64_t limit, least_rank, list[LIST]; /* the least ranks from `least_rank`, ascending */

    /* Only the last `wanted` of the list take hits. */
    __device__ __forceinline__ void reset(int wanted) {
        anchor = top = lens.falloff.background_score;
        total = depth = 0.0f;
        hits = 0;
        largest_key = -1.0f;
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            sums[c] = 0.0f;
        }
#pragma unroll
        for (int i = 0; i < LIST; i++) {
            list[i] = i < LIST - wanted ? 0 : LK_NO_RANK;
        }
    }

    __device__ __forceinline__ void move_anchor(float score) {
        const float fade = lk_exp2((anchor - score) * lens.falloff.rate);
        anchor = score;
        total *= fade;
        depth *= fade;
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            sums[c] *= fade;
        }
    }

    __device__ __forceinline__ lk_blend blend() const {
        const float fade = lk_exp2((anchor - top) * lens.falloff.rate);
        const float background = lk_exp2((lens.falloff.background_score - top) * lens.falloff.rate);
        return {top, fmaf(total, fade, background), background, depth * fade};
    }

    __device__ __forceinline__ void track(uint64_t rank) {
        if (rank >= least_rank) {
#pragma unroll
            for (int i = LIST - 1; i >= 0; i--) {
                const bool shifts = i > 0 && rank < list[lk_max(i - 1, 0)];
                list[i] = shifts ? list[lk_max(i - 1, 0)] : rank < list[i] ? rank : list[i];
            }
        }
    }

    /* The ray must hit the ball. Its `quads` lie `stride` apart, and the `first` is loaded. Hits
       are counted and limited if it `counts`. */
    __device__ __forceinline__ void add(const lk_ball &ball, float4 first, const float4 *quads,
                                        int stride, const int *sphere, bool counts) {
        const lk_hit hit = lk_hit_of(&lens, ray, ball);
        if (Extras && counts) {
            const float key = lk_key_of(&lens, ball);
            if (lk_rank(key, *sphere) > limit) {
                return;
            }
            hits++;
            largest_key = fmaxf(largest_key, key);
        }
        float lead = (hit.score - anchor) * lens.falloff.rate;
        while (lead > HEADROOM) { /* runs once; an `if` would become ten predicated instructions */
            move_anchor(hit.score);
            lead = (hit.score - anchor) * lens.falloff.rate;
        }
        const float weight = ball.opacity * hit.coverage * lk_exp2(lead);
        top = fmaxf(top, hit.score);
        total += weight;
        depth = fmaf(weight, hit.depth, depth);
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const float4 four = quad == 0 ? first : quads[quad * stride];
            const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int c = lk_max(4 * quad - 1, 0); c < lk_min(4 * quad + 3, Channels); c++) {
                sums[c] = fmaf(weight, values[(c + 1) % 4], sums[c]);
            }
        }
        /* As integers, depths below 0 come first and the end of a list that has room last. */
        if (Extras && __float_as_int(hit.depth) <= deepest()) {
            track(lk_rank(hit.depth, *sphere));
        }
    }

    __device__ __forceinline__ int deepest() const {
        return static_cast<int>(list[LIST - 1] >> 32) & INT32_MAX;
    }
};

} // namespace lk

#endif
