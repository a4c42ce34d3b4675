/* Operations of several kernels, and their workspaces. */
#include "core/arena.h"
#include "voxels/blocks.h"

static lk_blocks_args carve_bits(const lk_grid *grid, lk_arena *arena) {
    const int blocks = lk_volume(lk_coarser(grid->shape, LK_BLOCK_LEVEL));
    return (lk_blocks_args){
        .items = {blocks}, .grid = *grid, .bits = lk_arena_take(arena, sizeof(uint64_t) * blocks)};
}

/* The flags come last, and together. */
static lk_blocks_args carve_pyramid(const lk_grid *grid, lk_arena *arena) {
    lk_blocks_args job = carve_bits(grid, arena);
    const int *side = grid->shape.side;
    while (1 << job.top < lk_min(side[0], lk_min(side[1], side[2]))) {
        job.top++;
    }
    for (int level = LK_BLOCK_LEVEL + 1; level <= job.top; level++) {
        job.filled[level] = lk_arena_take(arena, lk_volume(lk_coarser(grid->shape, level)));
    }
    return job;
}

size_t lk_skip_codes_bytes(lk_shape shape) {
    lk_arena arena = {0};
    carve_pyramid(&(lk_grid){.shape = shape}, &arena);
    return lk_arena_size(&arena);
}

lk_status lk_skip_codes(const lk_codes_args *args, lk_target target) {
    lk_arena arena = {.base = args->workspace};
    lk_blocks_args job =
        carve_pyramid(&(lk_grid){.shape = args->shape, .links = args->links}, &arena);
    job.codes = args->out;
    char *flags = (char *)job.filled[LK_BLOCK_LEVEL + 1];
    if (flags) {
        LK_TRY(lk_zero(flags, arena.base + arena.used - flags, target));
    }
    LK_TRY(LK_RUN(lk_voxel_bits, &job, target));
    return LK_RUN(lk_voxel_skip_codes, &job, target);
}

size_t lk_distance_codes_bytes(lk_shape shape) {
    return sizeof(uint16_t) * lk_volume(shape);
}

size_t lk_place_occupancy(lk_shape shape, void *buffer, lk_occupancy *occupancy) {
    const size_t blocks = lk_volume(lk_coarser(shape, LK_BLOCK_LEVEL));
    occupancy->cells = buffer;
    occupancy->distance = buffer ? (int32_t *)(occupancy->cells + blocks) : NULL;
    return blocks * (sizeof(uint64_t) + sizeof(int32_t));
}

size_t lk_find_occupancy_bytes(lk_shape shape) {
    lk_arena arena = {0};
    carve_bits(&(lk_grid){.shape = shape}, &arena);
    return lk_arena_size(&arena);
}

lk_status lk_find_occupancy(const lk_grid *grid, void *workspace, lk_target target) {
    const lk_blocks_args job = carve_bits(grid, &(lk_arena){.base = workspace});
    LK_TRY(LK_RUN(lk_voxel_bits, &job, target));
    LK_TRY(LK_RUN(lk_voxel_cell_bits, &job, target));
    const lk_codes_args distances = {.shape = lk_coarser(grid->shape, LK_BLOCK_LEVEL),
                                     .links = grid->occupancy.distance,
                                     .out = grid->occupancy.distance,
                                     .workspace = job.bits}; /* spent, and four times too large */
    return LK_RUN(lk_distance_codes, &distances, target);
}
