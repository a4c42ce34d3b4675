/* Matrix products for small fused networks, on 64 rows at a time.

   A group of four warps works together, and each warp owns 16 rows. They live in registers as a
   *fragment*: lane 4g + t holds columns 8j + 2t and 8j + 2t + 1 of rows g and g + 8. A float16
   fragment keeps those pairs at [2j] and [2j + 1], a float32 one at [4j .. 4j + 3]. One product's
   float16 result is the next one's input as it stands.

   Code for sm_90a uses wgmma; all other targets use mma.sync on the same layouts. */
#ifndef LK_CORE_TENSOR_CORE_CUH
#define LK_CORE_TENSOR_CORE_CUH

#include <cuda_fp16.h>

#include "core/launch.cuh"
#include "core/scalar.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define LK_HAS_WGMMA 1
#include "core/wgmma.cuh"
#else
#define LK_HAS_WGMMA 0
#endif

namespace lk {

constexpr int GROUP_WARPS = 4, GROUP = GROUP_WARPS * WARP, GROUP_ROWS = 64;
constexpr int BLOCK_BYTES = 128;
constexpr uint32_t HALF2_ONES = 0x3c003c00u;

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* A float16 matrix in shared memory, as row-major 8x8 blocks. Word 4g + t of a block is what lane
   4g + t holds of it, so fragments move without bank conflicts. */
template <int Rows, int Columns> struct alignas(BLOCK_BYTES) matrix {
    static constexpr int ROW_BYTES = Columns / 8 * BLOCK_BYTES;
    uint32_t blocks[Rows / 8][Columns / 8][WARP];

    __device__ uint32_t address(int block_row, int block_column) const {
        return static_cast<uint32_t>(__cvta_generic_to_shared(this)) + block_row * ROW_BYTES +
               block_column * BLOCK_BYTES;
    }
};

__device__ __forceinline__ half2 as_half2(uint32_t bits) {
    half2 pair;
    memcpy(static_cast<void *>(&pair), &bits, sizeof pair);
    return pair;
}

__device__ __forceinline__ uint32_t as_bits(half2 pair) {
    uint32_t bits;
    memcpy(&bits, static_cast<const void *>(&pair), sizeof bits);
    return bits;
}

/* Writes this warp's 16 rows. */
template <int Size, int Columns>
__device__ __forceinline__ void store_rows(matrix<GROUP_ROWS, Columns> &to, int warp,
                                           const uint32_t (&fragment)[Size]) {
    const int lane = lane_index();
#if LK_HAS_WGMMA
    const uint32_t address = to.address(2 * warp + lane / 8 % 2, lane / 16) + lane % 8 * 16;
#pragma unroll
    for (int i = 0; i < Size; i += 4) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         address + i / 2 * BLOCK_BYTES),
                     "r"(fragment[i]), "r"(fragment[i + 1]), "r"(fragment[i + 2]),
                     "r"(fragment[i + 3])
                     : "memory");
    }
#else
#pragma unroll
    for (int i = 0; i < Size; i++) {
        to.blocks[2 * warp + i % 2][i / 2][lane] = fragment[i];
    }
#endif
}

/* Loads two blocks: the one at `address`, and the one `step` bytes on. */
template <bool Transposed>
__device__ __forceinline__ void load_blocks(uint32_t *two, uint32_t address, int step) {
    const uint32_t row = address + lane_index() / 8 % 2 * step + lane_index() % 8 * 16;
    if constexpr (Transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(two[0]), "=r"(two[1])
                     : "r"(row)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(two[0]), "=r"(two[1])
                     : "r"(row)
                     : "memory");
    }
}

/* Reads this warp's 16 rows. */
template <int Size, int Columns>
__device__ __forceinline__ void load_rows(uint32_t (&fragment)[Size],
                                          const matrix<GROUP_ROWS, Columns> &from, int warp) {
#pragma unroll
    for (int i = 0; i < Size; i += 2) {
        load_blocks<false>(&fragment[i], from.address(2 * warp, i / 2), from.ROW_BYTES);
    }
}

/* d[16 x 8] += a[16 x 16] b[16 x 8] */
__device__ __forceinline__ void mma(uint32_t *d, const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 "
        "{%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
        : "+r"(d[0]), "+r"(d[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ __forceinline__ void mma(float *d, const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/* Keeps the compiler from moving uses of a fragment across an asynchronous product. */
template <int Size> __device__ __forceinline__ void pin(uint32_t (&fragment)[Size]) {
#pragma unroll
    for (int i = 0; i < Size; i++) {
        asm volatile("" : "+r"(fragment[i])::"memory");
    }
}

template <int Size> __device__ __forceinline__ void pin(float (&fragment)[Size]) {
#pragma unroll
    for (int i = 0; i < Size; i++) {
        asm volatile("" : "+f"(fragment[i])::"memory");
    }
}

/* Call between storing to a matrix and the barrier after which a product reads it. */
__device__ __forceinline__ void publish_stores() {
#if LK_HAS_WGMMA
    wgmma::publish();
#endif
}

/* For a block of one or two groups. A barrier named by a register would reserve all 16. */
__device__ __forceinline__ void sync_group(int group) {
    if (group == 0) {
        asm volatile("bar.sync 1, %0;" ::"n"(GROUP) : "memory");
    } else {
        asm volatile("bar.sync 2, %0;" ::"n"(GROUP) : "memory");
    }
}

/* A layer: a row of 64 weights for each neuron, then 8 columns that add up to half its bias. */
template <int Neurons> using layer = matrix<Neurons, 72>;

/* Starts sums = rows weights' + bias, or with `Backward` sums = rows weights. Until
   finish_products, neither fragment may be touched. */
template <bool Backward, typename Sum, int Sums, int Size, int Neurons>
__device__ __forceinline__ void start_product(Sum (&sums)[Sums], uint32_t (&rows)[Size],
                                              const layer<Neurons> &weights) {
    static_assert(Size * 4 == (Backward ? Neurons : 64));
    constexpr int SUMMED = Backward ? layer<Neurons>::ROW_BYTES : BLOCK_BYTES;
    constexpr int OTHER = Backward ? BLOCK_BYTES : layer<Neurons>::ROW_BYTES;
    const uint32_t base = weights.address(0, 0), bias = weights.address(0, 8);
    /* The bias is ones times its block, twice: on an H100, no slower than moving it into `sums`. */
    uint32_t ones[4] = {HALF2_ONES, HALF2_ONES, HALF2_ONES, HALF2_ONES};
#pragma unroll
    for (int i = 0; i < Sums; i++) {
        sums[i] = 0;
    }
#if LK_HAS_WGMMA
    pin(rows);
    pin(ones);
    wgmma::fence();
    if constexpr (Backward) {
        wgmma::from_registers<true, false>(sums, rows, wgmma::operand(base, SUMMED, OTHER));
    } else {
        wgmma::from_registers<false, false>(sums, ones, wgmma::operand(bias, 0, OTHER));
    }
#pragma unroll
    for (int k = Backward ? 1 : 0; k < Size / 4; k++) {
        wgmma::from_registers<Backward, true>(sums, &rows[4 * k],
                                              wgmma::operand(base + 2 * k * SUMMED, SUMMED, OTHER));
    }
    wgmma::commit();
#else
    constexpr int BLOCKS = (Backward ? 64 : Neurons) / 8;
#pragma unroll
    for (int k = Backward ? 0 : -1; k < Size / 4; k++) {
#pragma unroll
        for (int j = 0; j < BLOCKS; j++) {
            uint32_t b[2];
            load_blocks<Backward>(b, (k < 0 ? bias : base + 2 * k * SUMMED) + j * OTHER,
                                  k < 0 ? 0 : SUMMED);
            mma(&sums[j * (Sums / BLOCKS)], k < 0 ? ones : &rows[4 * k], b);
        }
    }
#endif
}

/* Starts sums += left' right, summed over the group's 64 rows: a layer's weight gradient. Until
   finish_products, neither `sums` nor the matrices may be touched. */
template <int Columns>
__device__ __forceinline__ void
start_outer_product(float (&sums)[Columns / 2], const matrix<GROUP_ROWS, 64> &left,
                    const matrix<GROUP_ROWS, Columns> &right, [[maybe_unused]] int warp) {
#if LK_HAS_WGMMA
    pin(sums);
    wgmma::fence();
#pragma unroll
    for (int k = 0; k < GROUP_ROWS / 8; k += 2) {
        wgmma::from_shared(sums, wgmma::operand(left.address(k, 0), left.ROW_BYTES, BLOCK_BYTES),
                           wgmma::operand(right.address(k, 0), right.ROW_BYTES, BLOCK_BYTES));
    }
    wgmma::commit();
#else
#pragma unroll
    for (int k = 0; k < GROUP_ROWS / 8; k += 2) {
        uint32_t a[4], b[2];
        load_blocks<true>(&a[0], left.address(k, 2 * warp), BLOCK_BYTES);
        load_blocks<true>(&a[2], left.address(k + 1, 2 * warp), BLOCK_BYTES);
#pragma unroll
        for (int j = 0; j < Columns / 8; j++) {
            load_blocks<true>(b, right.address(k, j), right.ROW_BYTES);
            mma(&sums[4 * j], a, b);
        }
    }
#endif
}

/* Waits for all products but the last `Pending`; `sums` are their results. */
template <int Pending = 0, typename... Fragments>
__device__ __forceinline__ void finish_products([[maybe_unused]] Fragments &...sums) {
#if LK_HAS_WGMMA
    wgmma::wait<Pending>();
    (pin(sums), ...);
#endif
}

template <bool Backward, typename Sums, typename Rows, typename Layer>
__device__ __forceinline__ void multiply(Sums &sums, Rows &rows, const Layer &weights) {
    start_product<Backward>(sums, rows, weights);
    finish_products(sums);
}

} // namespace lk

#endif
