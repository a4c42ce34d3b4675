/* Counter-based random numbers: a draw is a function of (seed, step, index) alone, so both devices
   draw the same values in any order. */
#ifndef LK_CORE_RANDOM_H
#define LK_CORE_RANDOM_H

#include "core/common.h"

/* A bijection with good avalanche; the constants are those of MurmurHash3's finaliser. */
LK_INLINE uint32_t lk_mix(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

LK_INLINE uint32_t lk_random_key(uint64_t seed, uint32_t step) {
    return lk_mix(lk_mix(lk_mix((uint32_t)(seed >> 32) + 0x9e3779b9u) ^ (uint32_t)seed) + step);
}

LK_INLINE uint32_t lk_random_bits(uint32_t key, uint32_t index) {
    return lk_mix(lk_mix(index) ^ key);
}

/* Uniform in [0, 1). */
LK_INLINE float lk_random_uniform(uint32_t key, uint32_t index) {
    return (float)(int32_t)(lk_random_bits(key, index) >> 8) * 0x1p-24f;
}

#endif
