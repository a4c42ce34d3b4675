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
    job.items.count = lk_volume(lk_slabs_of(args->shape));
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

/* A background brings the plain colour with it, so the grid before it is drawn on black. */
static lk_march before_background(const lk_grid *grid, lk_march march) {
    if (grid->background.links) {
        march.background[0] = march.background[1] = march.background[2] = 0.0f;
    }
    return march;
}

static lk_backdrop_args backdrop_of(const lk_rays_args *rays) {
    const int count = rays->grid.background.links ? rays->count : 0;
    return (lk_backdrop_args){.items = {count, rays->in_order}, .rays = *rays};
}

lk_status lk_render_frame(const lk_frame_args *args, lk_target target) {
    lk_frame_args front = *args;
    front.march = before_background(&args->grid, args->march);
    LK_TRY(LK_RUN(lk_voxel_frame, &front, target));
    lk_backdrop_args behind =
        backdrop_of(&(lk_rays_args){.grid = args->grid,
                                    .march = args->march,
                                    .count = args->view.width * args->view.height,
                                    .results = args->out});
    behind.view = args->view;
    return behind.items.count ? LK_RUN(lk_voxel_backdrop, &behind, target) : LK_OK;
}

lk_status lk_render_rays(const lk_rays_args *args, lk_target target) {
    lk_rays_args front = *args;
    front.march = before_background(&args->grid, args->march);
    LK_TRY(LK_RUN(lk_voxel_rays, &front, target));
    const lk_backdrop_args behind = backdrop_of(args);
    return behind.items.count ? LK_RUN(lk_voxel_backdrop, &behind, target) : LK_OK;
}

lk_status lk_render_rays_backward(const lk_rays_args *args, lk_target target) {
    LK_TRY(LK_RUN(lk_voxel_rays_backward, args, target));
    const lk_backdrop_args behind = backdrop_of(args);
    const bool wanted = behind.items.count && (args->to_background || args->to_origins);
    return wanted ? LK_RUN(lk_voxel_backdrop_backward, &behind, target) : LK_OK;
}
