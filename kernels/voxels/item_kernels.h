/* The family's item kernels: threads that share an item on a GPU, and items in a task on a CPU.
   Only items.cu and items_cpu.c include it. */
#include "voxels/background.h"
#include "voxels/blocks.h"
#include "voxels/fit_background.h"
#include "voxels/fit_rows.h"
#include "voxels/numbering.h"
#include "voxels/sampling.h"
#include "voxels/updates.h"

// NOLINTBEGIN(misc-definitions-in-headers): each build includes this once
LK_ITEM_KERNEL(lk_voxel_bits, lk_blocks_args, lk_bits_item, 1, 1024)
LK_ITEM_KERNEL(lk_voxel_skip_codes, lk_blocks_args, lk_skip_codes_item, 1, 4096)
LK_ITEM_KERNEL(lk_voxel_cell_bits, lk_blocks_args, lk_cell_bits_item, 1, 4096)
LK_ITEM_KERNEL(lk_voxel_sample, lk_sample_args, lk_sample_item, 8, 512)
LK_ITEM_KERNEL(lk_voxel_sample_density, lk_sample_args, lk_sample_item, 1, 4096)
LK_ITEM_KERNEL(lk_voxel_sample_backward, lk_sample_args, lk_sample_backward_item, 32, 2048)
LK_ITEM_KERNEL(lk_cubemap_sample, lk_cubemap_args, lk_cubemap_item, 1, 4096)
LK_ITEM_KERNEL(lk_voxel_variation, lk_variation_args, lk_variation_item, 32, 1024)
LK_ITEM_KERNEL(lk_voxel_rmsprop, lk_rmsprop_args, lk_rmsprop_item, 8, 4096)
LK_ITEM_KERNEL(lk_voxel_select, lk_numbering_args, lk_select_item, 1, 65536)
LK_ITEM_KERNEL(lk_voxel_count, lk_numbering_args, lk_count_item, 1, 1024)
LK_ITEM_KERNEL(lk_voxel_number, lk_numbering_args, lk_number_item, 1, 1024)
LK_ITEM_KERNEL(lk_voxel_list, lk_numbering_args, lk_list_item, 1, 65536)
LK_ITEM_KERNEL(lk_voxel_check, lk_numbering_args, lk_check_item, 1, 65536)
LK_ITEM_KERNEL(lk_voxel_fit_smooth, lk_voxel_step, lk_smooth_item, 8, 256)
LK_ITEM_KERNEL(lk_voxel_backdrop, lk_backdrop_args, lk_backdrop_item, 1, 256)
LK_ITEM_KERNEL(lk_voxel_backdrop_backward, lk_backdrop_args, lk_backdrop_backward_item, 1, 64)
LK_ITEM_KERNEL(lk_background_variation, lk_background_variation_args, lk_background_variation_item,
               1, 4096)
LK_ITEM_KERNEL(lk_background_sample, lk_background_sample_args, lk_background_sample_item, 1, 512)
LK_ITEM_KERNEL(lk_background_fit_smooth, lk_voxel_step, lk_smooth_background_item, 1, 4096)
LK_ITEM_KERNEL(lk_background_fit_update, lk_voxel_step, lk_update_background_item, 1, 16384)
// NOLINTEND(misc-definitions-in-headers)
