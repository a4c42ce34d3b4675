/* The backward pass on the GPU. Each sphere's box is walked again (walk.cuh), by one of two
   kernels. In both, a thread prepares each sphere of a batch in shared memory, warps walk them as
   they come free, and the same thread turns the sums into gradients (worker.cuh).

   - Large spheres are taken in sorted order, so that a block's warps share their pixels in L1. A
     whole warp walks one, tile by tile, at about 75 instructions a tile, which bound it. Where a
     level has few and huge spheres, many warps each leave the sums of one part in memory.
   - Small spheres are taken in the caller's order, which keeps their gradients' stores together.
     A block sorts its batch by area, and a warp walks several at once. Instructions and the wait
     for L2 bound it. This kernel also adds up the huge spheres' parts.

   Only views that share spheres make the order of atomic additions matter. The deterministic mode
   takes one view at a time.
   Contraction is off, so that it finds the hits that were drawn.
   Spills are allowed: a few words cost an H100 less than fewer resident warps do. */
#include "spheres/worker.cuh"

namespace {

using namespace lk;

constexpr int SLOPE_THREADS = 256, LARGE_THREADS = 256;

struct backward_job {
    lk_differentiate_args args;
    int first_view;
};

/* blockIdx.y is the view. `Quads` is 0 for any number. */
template <int Quads>
__global__ __launch_bounds__(SLOPE_THREADS) void slopes_kernel(
    const __grid_constant__ lk_differentiate_args args) {
    const lk_sphere_scene &scene = args.call.scene;
    const unsigned pixel = thread_number(), view = blockIdx.y, row = pixel / scene.width;
    if (row < scene.height) {
        lk_find_slope(&args, Quads ? Quads : args.quads, view, pixel - row * scene.width, row);
    }
    if (accumulates(args)) {
        const int64_t threads = int64_t{gridDim.x} * SLOPE_THREADS;
        lk_clear_sums(&args, view * threads + pixel, gridDim.y * threads);
    }
}

/* Worker `number`'s unbroken share of `count` things. */
struct share {
    int first, count;
};

__device__ __forceinline__ share share_of(unsigned count, unsigned workers, unsigned number) {
    const unsigned least = count / workers, extra = count % workers;
    return {static_cast<int>(number * least + (number < extra ? number : extra)),
            static_cast<int>(least + (number < extra))};
}

/* Warps take turns as they come free. No sum depends on which one does. */
__device__ __forceinline__ int take_turn(int *next_turn) {
    return __shfl_sync(ALL_LANES, lane_index() == 0 ? atomicAdd(next_turn, 1) : 0, 0);
}

/* blockIdx.x counts the views' workers, and blockIdx.y the layers of quads. */
template <int Quads, bool Orthographic, terms Terms>
__global__
__launch_bounds__(LARGE_THREADS,
                  Quads == 1 ? 4 : 2) void large_kernel(const __grid_constant__ backward_job job) {
    using block = worker<Quads, Orthographic, Terms>;
    __shared__ typename block::shared_memory shared;
    __shared__ float4 queues[LARGE_THREADS / WARP][WARP];
    const lk_differentiate_args &args = job.args;
    const int number = static_cast<int>(blockIdx.x) % args.large_workers,
              thread = static_cast<int>(threadIdx.x);
    const block mine = {args, job.first_view + static_cast<int>(blockIdx.x) / args.large_workers};

    /* Lane n finds the block's share of the parts of level n. The highest levels come first. */
    const int level = lane_index();
    const bool is_large = level >= LK_FIRST_LARGE_LEVEL && level < args.trace.levels;
    const lk_run run = is_large ? lk_level_run(&args.trace, mine.view, level, level + 1) : lk_run{};
    const int level_parts = is_large ? mine.parts_at(level, run) : 1;
    const int units = static_cast<int>(run.end - run.begin) * level_parts;
    const int busy =
        lk_max(lk_min(lk_ceil_div(units, LARGE_THREADS / WARP), args.large_workers), 1);
    const share level_share = number < busy ? share_of(units, busy, number) : share{};
    const int through = running_count(level_share.count),
              total = __shfl_sync(ALL_LANES, through, WARP - 1);
    if (total == 0) {
        if (args.call.to_cameras && mine.first_quad == 0 && thread < LK_CAMERA_SUMS) {
            *mine.camera_sum(thread, args.small_workers + number) = 0.0f;
        }
        return;
    }
    struct level_plan {
        uint32_t first_place;
        int parts, first_part, through;
    };
    __shared__ level_plan plans[WARP];
    if (thread < WARP) {
        plans[level] = {run.begin, level_parts, level_share.first - (through - level_share.count),
                        through};
    }
    block::clear_camera_sums(shared);

    struct unit {
        int level, number, sphere;
    };
    const auto unit_at = [&](int index) {
        int its_level = LK_FIRST_LARGE_LEVEL;
        while (plans[its_level].through <= index) {
            its_level++;
        }
        const level_plan plan = plans[its_level];
        return unit{its_level, plan.first_part + index,
                    args.trace.spheres[plan.first_place + (plan.first_part + index) / plan.parts]};
    };
    for (int left = total; left > 0; left -= BATCH) {
        const int count = lk_min(left, BATCH);
        __syncthreads();
        if (thread < count) {
            const unit taken = unit_at(left - 1 - thread);
            subject<Quads> ready = mine.prepare(taken.sphere);
            ready.parts = plans[taken.level].parts;
            ready.part = taken.number % ready.parts;
            shared.slots[thread].before = ready;
        }
        if (thread == 0) {
            shared.next_turn = 0;
        }
        __syncthreads();
        for (int turn = take_turn(&shared.next_turn); turn < count;
             turn = take_turn(&shared.next_turn)) {
            typename block::walker walker = {args, mine.lens, mine.view, mine.first_quad,
                                             shared.slots[turn].before};
            walker.visit_tiles(queues[warp_index()]);
            walker.add_up(WARP);
            __syncwarp();
            if (lane_index() == 0) {
                block::walker::copy(shared.slots[turn].after, walker.sums);
            }
        }
        __syncthreads();
        if (thread < count) {
            if (const unit taken = unit_at(left - 1 - thread); plans[taken.level].parts > 1) {
                mine.level_parts(taken.level)[taken.number] = shared.slots[thread].after;
            } else {
                mine.conclude(taken.sphere, true, shared.slots[thread].after,
                              shared.camera_sums[thread]);
            }
        }
    }
    mine.write_camera_sums(shared, args.small_workers + number);
}

/* The place of a sphere that has a box. */
__device__ __forceinline__ uint32_t find_place(const lk_differentiate_args &args, int view,
                                               int sphere, lk_box box) {
    const int cell = lk_cell_of(&args.call.scene, &args.trace, view, box);
    uint32_t low = args.trace.starts[cell], high = args.trace.starts[cell + 1];
    while (low + 1 < high) {
        const uint32_t middle = (low + high) / 2;
        (args.trace.spheres[middle] <= sphere ? low : high) = middle;
    }
    return low;
}

/* Adds up the parts of the warp's huge spheres, if they were cut. Returns whether this lane's was.
 */
template <typename Block>
__device__ __forceinline__ bool gather_parts(const Block &mine, typename Block::slot *slots,
                                             bool is_huge) {
    bool gathered = false;
    for (uint32_t left = __ballot_sync(ALL_LANES, is_huge); left != 0;) {
        const int owner = take_bit(left);
        typename Block::walker walker = {mine.args, mine.lens, mine.view, mine.first_quad,
                                         slots[owner].before};
        const int level = lk_level_of(walker.of.box);
        const lk_run run = lk_level_run(&mine.args.trace, mine.view, level, level + 1);
        const int parts = mine.parts_at(level, run);
        if (parts > 1) {
            const auto *found =
                mine.level_parts(level) +
                (find_place(mine.args, mine.view, walker.of.sphere, walker.of.box) - run.begin) *
                    parts;
            for (int part = lane_index(); part < parts; part += WARP) {
                Block::walker::for_sums(walker.sums, found[part],
                                        [](float &sum, float value) { sum += value; });
            }
            walker.add_up(WARP);
            __syncwarp();
            if (lane_index() == owner) {
                Block::walker::copy(slots[owner].after, walker.sums);
                gathered = true;
            }
        }
    }
    return gathered;
}

/* A team of 4 lanes walks a box of up to 64 pixels, and one of 16 a larger one. */
constexpr int NARROW_BITS = 2, WIDE_BITS = 4, WIDE_GRADES = WARP / 2;

/* Boxes of one grade take their teams equally many steps. The largest have the first of 32. */
__device__ __forceinline__ int grade_of(lk_box box) {
    const int last = (box.right - box.left + 1) * (box.bottom - box.top + 1) - 1;
    return last < 64 ? WARP - 1 - (last >> NARROW_BITS) : WIDE_GRADES + 3 - (last >> WIDE_BITS);
}

template <int Quads, bool Orthographic, terms Terms>
__global__
__launch_bounds__(BATCH,
                  Quads == 1 ? 8 : 4) void small_kernel(const __grid_constant__ backward_job job) {
    using block = worker<Quads, Orthographic, Terms>;
    __shared__ typename block::shared_memory shared;
    __shared__ int grade_counts[WARP];
    __shared__ uint8_t graded[BATCH];
    const lk_differentiate_args &args = job.args;
    const int number = static_cast<int>(blockIdx.x) % args.small_workers,
              thread = static_cast<int>(threadIdx.x), lane = lane_index();
    const block mine = {args, job.first_view + static_cast<int>(blockIdx.x) / args.small_workers};
    const share all = share_of(args.call.scene.count, args.small_workers, number);
    block::clear_camera_sums(shared);
    if (thread < WARP) {
        grade_counts[thread] = 0;
    }
    __syncthreads();

    for (int first = all.first; first < all.first + all.count; first += BATCH) {
        const int sphere = first + thread;
        const bool exists = sphere < all.first + all.count;
        int level = -1, grade = 0, arrival = 0;
        if (exists) {
            const subject<Quads> ready = mine.prepare(sphere);
            shared.slots[thread].before = ready;
            level = lk_is_empty(ready.box) ? -1 : lk_level_of(ready.box);
            if (level >= 0 && level < LK_FIRST_LARGE_LEVEL) {
                grade = grade_of(ready.box);
                arrival = atomicAdd(&grade_counts[grade], 1);
            }
        }
        __syncthreads();
        const int in_grade = grade_counts[lane], through = running_count(in_grade);
        const int position = __shfl_sync(ALL_LANES, through - in_grade, grade) + arrival;
        const int wide = __shfl_sync(ALL_LANES, through, WIDE_GRADES - 1),
                  count = __shfl_sync(ALL_LANES, through, WARP - 1);
        if (level >= 0 && level < LK_FIRST_LARGE_LEVEL) {
            graded[position] = static_cast<uint8_t>(thread);
        }
        if (thread == 0) {
            shared.next_turn = 0;
        }
        const bool concludes =
            gather_parts(mine, &shared.slots[thread - lane], level >= LK_FIRST_SHARED_LEVEL) ||
            (exists && level < LK_FIRST_LARGE_LEVEL);
        __syncthreads();
        if (thread < WARP) {
            grade_counts[thread] = 0;
        }
        for (;;) {
            const int turn = take_turn(&shared.next_turn),
                      narrow_turn = turn - lk_ceil_div(wide, WARP >> WIDE_BITS);
            const int bits = narrow_turn < 0 ? WIDE_BITS : NARROW_BITS;
            const int start = narrow_turn < 0 ? turn * (WARP >> WIDE_BITS)
                                              : wide + narrow_turn * (WARP >> NARROW_BITS);
            if (start >= count) {
                break;
            }
            const int taken = start + (lane >> bits), member = lane & ((1 << bits) - 1);
            const bool active = taken < (narrow_turn < 0 ? wide : count);
            auto &slot = shared.slots[graded[active ? taken : start]];
            typename block::walker walker = {args, mine.lens, mine.view, mine.first_quad,
                                             slot.before};
            if (active) {
                walker.visit_pixels(member, 1 << bits);
            }
            walker.add_up(1 << bits);
            __syncwarp();
            if (active && member == 0) {
                block::walker::copy(slot.after, walker.sums);
            }
        }
        __syncthreads();
        if (concludes) {
            mine.conclude(sphere, level >= 0, shared.slots[thread].after,
                          shared.camera_sums[thread]);
        }
    }
    mine.write_camera_sums(shared, number);
}

constexpr int CAMERA_THREADS = 1024;

/* blockIdx.x is the entry, and blockIdx.y the view. */
__global__ __launch_bounds__(CAMERA_THREADS) void cameras_kernel(
    const __grid_constant__ lk_differentiate_args args) {
    __shared__ float2 warp_sums[CAMERA_THREADS / WARP];
    const int view = static_cast<int>(blockIdx.y), entry = static_cast<int>(blockIdx.x);
    const int workers = args.small_workers + args.large_workers;
    const float *sums = &args.camera_sums[view * LK_CAMERA_SUMS * workers];
    float sum = 0.0f, count = 0.0f;
    for (int worker = static_cast<int>(threadIdx.x); worker < workers; worker += CAMERA_THREADS) {
        sum += sums[entry * workers + worker];
        count += sums[LK_CAMERA_FLOATS * workers + worker];
    }
    const float2 both = {warp_sum(sum), warp_sum(count)};
    if (lane_index() == 0) {
        warp_sums[threadIdx.x / WARP] = both;
    }
    __syncthreads();
    sum = warp_sum(warp_sums[lane_index()].x);
    count = warp_sum(warp_sums[lane_index()].y);
    if (threadIdx.x == 0) {
        lk_write_camera_gradient(&args.call, view, entry, sum, count);
    }
}

template <int Quads, bool Orthographic, terms Terms>
lk_status walk_spheres(const lk_differentiate_args &args, lk_target target) {
    const lk_sphere_scene &scene = args.call.scene;
    const int together = args.call.deterministic ? 1 : scene.views;
    const int layers = lk_ceil_div(args.quads, Quads);
    for (int first = 0; first < scene.views; first += together) {
        const backward_job job = {args, first};
        LK_TRY(launch(large_kernel<Quads, Orthographic, Terms>,
                      {together * args.large_workers, LARGE_THREADS, 0, layers}, target, job));
        LK_TRY(launch(small_kernel<Quads, Orthographic, Terms>,
                      {together * args.small_workers, BATCH, 0, layers}, target, job));
    }
    return LK_OK;
}

template <bool Orthographic>
lk_status choose_kernels(const lk_differentiate_args &args, lk_target target) {
    const lk_spheres_backward_args &call = args.call;
    if (args.quads > 1) {
        return call.scene.pulsar_gradient
                   ? walk_spheres<LK_WIDE_QUADS, Orthographic, terms::PULSAR>(args, target)
                   : walk_spheres<LK_WIDE_QUADS, Orthographic, terms::FULL>(args, target);
    }
    if (call.scene.pulsar_gradient) {
        return walk_spheres<1, Orthographic, terms::PULSAR>(args, target);
    }
    const bool plain = !call.to_opacity.data && !call.depth_gradient.data &&
                       call.scene.max_hits == 0 && (!call.to_cameras || call.poses_only);
    return plain ? walk_spheres<1, Orthographic, terms::PLAIN>(args, target)
                 : walk_spheres<1, Orthographic, terms::FULL>(args, target);
}

} // namespace

lk_status lk_differentiate_spheres_cuda(const lk_differentiate_args *args, lk_target target) {
    const lk_sphere_scene &scene = args->call.scene;
    const int blocks = lk_max(lk_ceil_div(scene.height * scene.width, SLOPE_THREADS),
                              scene.views > 1 ? args->large_workers / 4 : 1);
    LK_TRY(launch(args->quads == 1 ? slopes_kernel<1> : slopes_kernel<0>,
                  {blocks, SLOPE_THREADS, 0, scene.views}, target, *args));
    LK_TRY(scene.orthographic ? choose_kernels<true>(*args, target)
                              : choose_kernels<false>(*args, target));
    return args->call.to_cameras
               ? launch(cameras_kernel, {LK_CAMERA_FLOATS, CAMERA_THREADS, 0, scene.views}, target,
                        *args)
               : LK_OK;
}
