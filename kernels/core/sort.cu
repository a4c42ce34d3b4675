/* Spills are allowed: the kernels are CUB's. */
#include "core/sort.h"

#include <cub/device/device_radix_sort.cuh>

lk_status lk_sort_pairs_cuda(lk_sort_args *args, lk_target target) {
    cub::DoubleBuffer<uint32_t> keys(args->keys[0], args->keys[1]);
    cub::DoubleBuffer<uint32_t> values(args->values[0], args->values[1]);
    size_t bytes = lk_sort_scratch_bytes(args->count);
    cudaGetLastError(); /* CUB would report an earlier call's failure as its own */
    LK_TRY(cub::DeviceRadixSort::SortPairs(args->scratch, bytes, keys, values, args->count, 0,
                                           args->key_bits,
                                           static_cast<cudaStream_t>(target.stream)));
    args->keys[0] = keys.Current();
    args->keys[1] = keys.Alternate();
    args->values[0] = values.Current();
    args->values[1] = values.Alternate();
    return LK_OK;
}
