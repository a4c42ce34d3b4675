/* Images, rays and their gradients on the CPU. A task is a row of pixels, or a run of rays. */
#include "voxels/gradient.h"
#include "voxels/walk_cpu.h"

enum { RAYS_PER_TASK = 64 };

static void render_ray(const lk_grid *grid, const lk_march *march, const lk_line *line,
                       const lk_results *out, int64_t index) {
    const lk_ray ray = lk_cast(grid, march, line);
    lk_walker walker;
    lk_start_walk(&walker, &ray);
    while (lk_walk(grid, march, &ray, out->sparsity, &walker)) {
    }
    lk_finish(&walker.sums, march);
    lk_store_sums(grid, march, line, &walker.sums, out, index);
}

static void render_row(const void *context, int y) {
    const lk_frame_args *args = context;
    for (int x = 0; x < args->view.width; x++) {
        const lk_line line = lk_pixel_line(&args->view, x, y);
        render_ray(&args->grid, &args->march, &line, &args->out, y * args->view.width + x);
    }
}

lk_status LK_CPU_BUILD(lk_voxel_frame)(const lk_frame_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->view.height, render_row, args);
    return LK_OK;
}

LK_INLINE void raise_corners(const lk_frame_args *args, const lk_cell *cell, float weight) {
    LK_UNROLL
    for (int corner = 0; corner < 8; corner++) {
        lk_atomic_raise(args->weights + lk_corner_offset(args->grid.shape, cell, corner), weight);
    }
}

/* The maximum-weight render of one pixel, through a dense volume. */
LK_INLINE void weigh_pixel(const lk_frame_args *args, int x, int y) {
    const lk_grid *grid = &args->grid;
    const lk_line line = lk_pixel_line(&args->view, x, y);
    const lk_ray ray = lk_cast(grid, &args->march, &line);
    float light = 1.0f;
    lk_cell cell;
    for (int i = 0; (i = lk_next_sample(grid, &ray, i, &cell)) < ray.count; i++) {
        float density[8];
        LK_UNROLL
        for (int corner = 0; corner < 8; corner++) {
            density[corner] = grid->values.density[lk_corner_offset(grid->shape, &cell, corner)];
        }
        const float sigma = lk_interpolate(&cell, density);
        if (sigma > args->march.sigma_threshold) {
            const float passes = lk_transmittance(sigma, ray.length);
            raise_corners(args, &cell, light * (1.0f - passes));
            light *= passes;
            if (light < args->march.stop_threshold && i < ray.count - 1) {
                return;
            }
        }
    }
    if (args->march.last_sample_opaque && ray.count > 0) {
        cell = lk_cell_of(grid, &ray, ray.count - 1);
        raise_corners(args, &cell, 1.0f);
    }
}

static void weigh_row(const void *context, int y) {
    const lk_frame_args args = *(const lk_frame_args *)context;
    for (int x = 0; x < args.view.width; x++) {
        weigh_pixel(&args, x, y);
    }
}

lk_status LK_CPU_BUILD(lk_voxel_weights)(const lk_frame_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(args->view.height, weigh_row, args);
    return LK_OK;
}

static void render_rays(const void *context, int task) {
    const lk_rays_args *args = context;
    for (int i = task * RAYS_PER_TASK; i < lk_min((task + 1) * RAYS_PER_TASK, args->count); i++) {
        const lk_line line = lk_listed_line(args, i);
        render_ray(&args->grid, &args->march, &line, &args->results, i);
    }
}

lk_status LK_CPU_BUILD(lk_voxel_rays)(const lk_rays_args *args, lk_target target) {
    (void)target;
    lk_parallel_for(lk_ceil_div(args->count, RAYS_PER_TASK), render_rays, args);
    return LK_OK;
}

typedef struct {
    const lk_rays_args *args;
    int rays_per_task;
    lk_row_locks *locks;
} backward_job;

typedef struct {
    const backward_job *job;
    const float *basis;
    float to_ray[LK_RAY_TERMS];
} ray_state;

static void add_to_row(void *context, int row, const float sums[LK_MOST_TERMS]) {
    ray_state *state = context;
    const lk_rays_args *args = state->job->args;
    const int count = args->grid.basis;
    const int64_t start = (int64_t)row * 3 * count;
    lk_lock_row(state->job->locks, row);
    for (int c = 0; args->to_grid.sh && c < 3; c++) {
        for (int k = 0; k < count; k++) {
            args->to_grid.sh[start + c * count + k] += sums[c] * state->basis[k];
        }
    }
    if (args->to_grid.density) {
        args->to_grid.density[row] += sums[3];
    }
    if (args->touched) {
        args->touched[row] = 1;
    }
    lk_unlock_row(state->job->locks, row);
    for (int c = 0; args->to_origins && c < 3; c++) {
        for (int k = 0; k < count; k++) {
            state->to_ray[LK_TO_BASIS + k] += sums[c] * args->grid.values.sh[start + c * count + k];
        }
    }
}

static void pull_back_ray(const backward_job *job, int index) {
    const lk_rays_args *args = job->args;
    const lk_line line = lk_listed_line(args, index);
    const lk_ray ray = lk_cast(&args->grid, &args->march, &line);
    const lk_demand demand = lk_demand_of(args, index);
    lk_walker walker;
    lk_start_walk(&walker, &ray);
    lk_corner_sums held = lk_no_corner_sums();
    ray_state state = {.job = job, .basis = walker.basis};
    while (lk_walk(&args->grid, &args->march, &ray, false, &walker)) {
        float terms[LK_MOST_TERMS] = {0}, pulls[8];
        const float thickness =
            lk_sample_gradient(&demand, &ray, &walker.sample, &walker.sums, terms);
        lk_add_terms(&held, &walker, terms, add_to_row, &state);
        if (args->to_origins) {
            for (int i = 0; i < 8; i++) {
                pulls[i] = terms[0] * walker.color[0][i] + terms[1] * walker.color[1][i] +
                           terms[2] * walker.color[2][i] + terms[3] * walker.corners.density[i];
            }
            lk_add_ray_terms(&args->grid, &demand, &walker.cell, &walker.sample, thickness, pulls,
                             state.to_ray);
        }
    }
    lk_emit_rest(&held, add_to_row, &state);
    if (args->to_origins) {
        lk_cast_backward(args, index, &ray, state.to_ray);
    }
}

static void pull_back_rays(const void *context, int task) {
    const backward_job *job = context;
    const int first = task * job->rays_per_task;
    for (int i = first; i < lk_min(first + job->rays_per_task, job->args->count); i++) {
        pull_back_ray(job, i);
    }
}

lk_status LK_CPU_BUILD(lk_voxel_rays_backward)(const lk_rays_args *args, lk_target target) {
    (void)target;
    lk_row_locks locks = {0};
    const backward_job job = {args, args->in_order ? lk_max(args->count, 1) : RAYS_PER_TASK,
                              &locks};
    lk_parallel_for(lk_ceil_div(args->count, job.rays_per_task), pull_back_rays, &job);
    return LK_OK;
}
