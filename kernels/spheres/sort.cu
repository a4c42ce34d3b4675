/* Binning on the GPU: a counting sort. A thread writes each sphere's record and takes a ticket from
   its cell, a scan turns counts into starts, and the tickets then lead the spheres' numbers to
   their cells. Atomics hand them out in no fixed order, so last a thread for each number counts the
   lower ones in its cell, which is its place there. Bytes and scattered sectors bound it.
   The check of the spheres' values is here too, with a thread for each.
   Contraction is off, so that the backward pass gives a sphere the same box. */
#include "spheres/device.cuh"

namespace {

using namespace lk;

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int SQUARE_LANES = 8;  /* that count the spheres of one square */
constexpr uint32_t CROWD = 2048; /* in a fuller cell, sorting beats counting the lower numbers */
static_assert(LK_SCAN_BLOCKS <= THREADS && THREADS <= CROWD);

__device__ __host__ int cell_count(const lk_draw_args &args) {
    return args.call.scene.views * lk_view_cells(&args.trace);
}

/* Cameras on the host travel as kernel arguments, which a graph can capture and no copy waits for.
 */
struct start_job {
    static constexpr int MOST = 8;
    lk_draw_args args;
    int first_view, views;
    lk_camera cameras[MOST];
};

__global__ __launch_bounds__(THREADS) void start_kernel(const __grid_constant__ start_job job) {
    const lk_draw_args &args = job.args;
    const int number = thread_number(), view = job.first_view + number;
    if (number < job.views) {
        const lk_camera camera =
            args.call.cameras_on_host ? job.cameras[number] : args.call.cameras[view];
        args.trace.views[view] = lk_view_of(&args.call, &camera, view);
    }
    if (job.first_view == 0) {
        for (int cell = number; cell <= cell_count(args); cell += THREADS * gridDim.x) {
            args.trace.starts[cell] = 0;
        }
        if (number < LK_SCAN_BLOCKS) {
            args.bins.scan_sums[number] = args.bins.queue_lengths[number % LK_QUEUES] = 0;
        }
    }
}

lk_status start(const lk_draw_args &args, lk_target target) {
    const int views = args.call.scene.views;
    const int step = args.call.cameras_on_host ? start_job::MOST : views;
    for (int first = 0; first < views; first += step) {
        start_job job = {args, first, lk_min(step, views - first)};
        if (args.call.cameras_on_host) {
            memcpy(job.cameras, &args.call.cameras[first], sizeof(lk_camera) * job.views);
        }
        const int threads = lk_max(job.views, first == 0 ? cell_count(args) / 4 : 0);
        LK_TRY(launch(start_kernel, {lk_ceil_div(threads, THREADS), THREADS}, target, job));
    }
    return LK_OK;
}

/* blockIdx.y is the view. */
__global__ __launch_bounds__(THREADS) void count_kernel(const __grid_constant__ lk_draw_args args) {
    const lk_sphere_scene &scene = args.call.scene;
    const int view = static_cast<int>(blockIdx.y), sphere = thread_number();
    __shared__ lk_record staged[THREADS];
    const int item = view * scene.count + sphere;
    lk_record record;
    lk_ticket ticket = {LK_NO_CELL, 0};
    if (sphere < scene.count) {
        const lk_view seen = args.trace.views[view];
        for (int c = 0; c < 3; c++) {
            record.features[c] = feature_of(scene, view, sphere, c);
        }
        const auto [placed, box] = lk_bin(&scene, &seen.camera, &seen.lens, view, sphere);
        if (!lk_is_empty(box)) {
            ticket.cell = lk_cell_of(&scene, &args.trace, view, box);
            ticket.arrival = atomicAdd(&args.trace.starts[ticket.cell], 1u);
            record.placed = placed;
            record.box = (box.left & 0xffu) | (box.top & 0xffu) << 8 |
                         ((box.right - box.left) & 0xffu) << 16 |
                         ((box.bottom - box.top) & 0xffu) << 24;
            staged[threadIdx.x] = record;
        }
    }
    /* Two lanes store each record, as L2 takes as long over half a sector as over a whole one. */
    const uint32_t kept = __ballot_sync(ALL_LANES, ticket.cell != LK_NO_CELL);
    __syncwarp();
    const int lane = lane_index();
    for (int half = lane; half < 2 * WARP; half += WARP) {
        if (kept >> half / 2 & 1) {
            reinterpret_cast<float4 *>(&args.bins.records[item - lane])[half] =
                reinterpret_cast<const float4 *>(&staged[threadIdx.x - lane])[half];
        }
    }
    if (sphere < scene.count) {
        args.bins.tickets[item] = ticket;
    }
}

/* The sum over the block's threads, and over those before this one. */
struct block_sums {
    uint32_t all, before;
};

__device__ __forceinline__ block_sums sum_block(uint32_t value) {
    __shared__ uint32_t warp_totals[WARPS];
    const uint32_t through = running_count(value);
    __syncthreads();
    if (lane_index() == WARP - 1) {
        warp_totals[threadIdx.x / WARP] = through;
    }
    __syncthreads();
    block_sums sums = {0, through - value};
    for (unsigned warp = 0; warp < WARPS; warp++) {
        sums.all += warp_totals[warp];
        sums.before += warp < threadIdx.x / WARP ? warp_totals[warp] : 0;
    }
    return sums;
}

constexpr int SCAN_ITEMS = 4;

/* A block publishes the sum of its share, plus one, and waits for those of the blocks before it,
   which started no later. */
__global__ __launch_bounds__(THREADS) void scan_kernel(const __grid_constant__ lk_draw_args args) {
    uint32_t *counts = args.trace.starts;
    volatile uint32_t *published = args.bins.scan_sums;
    const int share = lk_ceil_div(cell_count(args) + 1, static_cast<int>(gridDim.x));
    const int begin = static_cast<int>(blockIdx.x) * share, thread = static_cast<int>(threadIdx.x);
    const int end = lk_min(begin + share, cell_count(args) + 1);
    uint32_t sum = 0;
#pragma unroll SCAN_ITEMS
    for (int cell = begin + thread; cell < end; cell += THREADS) {
        sum += counts[cell];
    }
    sum = sum_block(sum).all;
    if (thread == 0) {
        published[blockIdx.x] = sum + 1;
    }
    uint32_t earlier = threadIdx.x < blockIdx.x ? 0 : 1;
    while (earlier == 0) {
        earlier = published[thread];
    }
    uint32_t start = sum_block(earlier - 1).all;
    for (int first = begin; first < end; first += THREADS * SCAN_ITEMS) {
        const int mine = first + thread * SCAN_ITEMS;
        uint32_t before[SCAN_ITEMS + 1] = {0};
        for (int i = 0; i < SCAN_ITEMS; i++) {
            before[i + 1] = before[i] + (mine + i < end ? counts[mine + i] : 0);
        }
        const block_sums sums = sum_block(before[SCAN_ITEMS]);
        for (int i = 0; i < SCAN_ITEMS; i++) {
            if (mine + i < end) {
                counts[mine + i] = start + sums.before + before[i];
            }
        }
        start += sums.all;
    }
}

/* Drawing takes the busiest squares first, so that none is left to run alone at the end. There is a
   queue for each half doubling of the spheres that reach a square. */
__device__ __forceinline__ void queue_square(const lk_draw_args &args, int square) {
    const lk_sphere_scene &scene = args.call.scene;
    const int columns = lk_ceil_div(scene.width, LK_SQUARE),
              rows = lk_ceil_div(scene.height, LK_SQUARE);
    const int column = square % columns, row = square / columns % rows,
              view = square / columns / rows;
    uint32_t reaching = 0;
    for (int run = lane_index() % SQUARE_LANES; run < args.trace.levels * LK_LEVEL_RUNS;
         run += SQUARE_LANES) {
        const lk_run found = lk_tile_run(&scene, &args.trace, lk_min(view, scene.views - 1),
                                         lk_square_at(column, row), run);
        reaching += found.end - found.begin;
    }
    for (int bit = 1; bit < SQUARE_LANES; bit *= 2) {
        reaching += __shfl_xor_sync(ALL_LANES, reaching, bit);
    }
    if (view < scene.views && lane_index() % SQUARE_LANES == 0) {
        const int halves = (__float_as_int(static_cast<float>(reaching + 1)) >> 22) - 2 * 127;
        const int queue = lk_max(LK_QUEUES - 1 - halves, 0);
        const uint32_t position = atomicAdd(&args.bins.queue_lengths[queue], 1u);
        args.bins.queues[queue * lk_square_count(&scene) + position] =
            static_cast<uint32_t>(view) << 20 | row << 10 | column;
    }
}

__device__ __host__ int queueing_blocks(const lk_sphere_scene &scene) {
    return lk_ceil_div(lk_square_count(&scene), THREADS / SQUARE_LANES);
}

/* The first blocks queue the squares. */
__global__
__launch_bounds__(THREADS) void scatter_kernel(const __grid_constant__ lk_draw_args args) {
    const lk_sphere_scene &scene = args.call.scene;
    const int item = thread_number() - queueing_blocks(scene) * THREADS;
    if (item < 0) {
        queue_square(args, thread_number() / SQUARE_LANES);
    } else if (item < scene.views * scene.count) {
        if (const lk_ticket ticket = args.bins.tickets[item]; ticket.cell != LK_NO_CELL) {
            args.bins.entries[__ldg(&args.trace.starts[ticket.cell]) + ticket.arrival] = {
                item % scene.count, ticket.cell};
        }
    }
}

/* The whole block sorts one cell, by a bitonic network whose exchanges all ascend, so that it needs
   no padding. */
__device__ void sort_crowd(const lk_draw_args &args, lk_run cell) {
    int32_t *spheres = args.trace.spheres + cell.begin;
    const uint32_t count = cell.end - cell.begin;
    for (uint32_t i = threadIdx.x; i < count; i += THREADS) {
        spheres[i] = args.bins.entries[cell.begin + i].sphere;
    }
    for (uint32_t sorted = 1; sorted < count; sorted *= 2) {
        for (uint32_t step = sorted; step > 0; step /= 2) {
            __syncthreads();
            for (uint32_t pair = threadIdx.x;; pair += THREADS) {
                const uint32_t low = 2 * pair - (pair & (step - 1));
                const uint32_t high = low ^ (step == sorted ? 2 * step - 1 : step);
                if (low >= count) {
                    break;
                }
                if (high < count && spheres[low] > spheres[high]) {
                    const int32_t sphere = spheres[low];
                    spheres[low] = spheres[high];
                    spheres[high] = sphere;
                }
            }
        }
    }
}

__global__ __launch_bounds__(THREADS) void order_kernel(const __grid_constant__ lk_draw_args args) {
    const lk_entry *entries = args.bins.entries;
    const uint32_t *starts = args.trace.starts;
    const uint32_t arrival = thread_number(), visible = starts[cell_count(args)];
    bool opens_crowd = false;
    if (arrival < visible) {
        const lk_entry mine = entries[arrival];
        const lk_run cell = {starts[mine.cell], starts[mine.cell + 1]};
        if (cell.end - cell.begin <= CROWD) {
            uint32_t place = cell.begin;
#pragma unroll 8
            for (const lk_entry *other = entries + cell.begin; other < entries + cell.end;
                 other++) {
                place += __ldg(&other->sphere) < mine.sphere;
            }
            args.trace.spheres[place] = mine.sphere;
        } else {
            opens_crowd = arrival == cell.begin;
        }
    }
    if (__syncthreads_or(opens_crowd)) { /* which then holds the block's last entry too */
        const uint32_t cell = entries[(blockIdx.x + 1) * THREADS - 1].cell;
        sort_crowd(args, {starts[cell], starts[cell + 1]});
    }
}

__global__
__launch_bounds__(THREADS) void check_kernel(const __grid_constant__ lk_spheres_check_args args) {
    const int view = thread_number() / args.scene.count,
              sphere = thread_number() % args.scene.count;
    const int problems = view < args.scene.views ? lk_problems_of(&args.scene, view, sphere) : 0;
    if (problems != 0) {
        atomicOr(args.problems, problems);
    }
}

} // namespace

lk_status lk_sort_spheres_cuda(const lk_draw_args *args, lk_target target) {
    const lk_sphere_scene &scene = args->call.scene;
    LK_TRY(start(*args, target));
    const int items = lk_ceil_div(scene.views * scene.count, THREADS);
    if (items > 0) {
        const int scanners =
            lk_min(lk_ceil_div(cell_count(*args) + 1, THREADS * SCAN_ITEMS), LK_SCAN_BLOCKS);
        LK_TRY(launch(count_kernel, {lk_ceil_div(scene.count, THREADS), THREADS, 0, scene.views},
                      target, *args));
        LK_TRY(launch(scan_kernel, {scanners, THREADS}, target, *args));
    }
    LK_TRY(launch(scatter_kernel, {queueing_blocks(scene) + items, THREADS}, target, *args));
    return items > 0 ? launch(order_kernel, {items, THREADS}, target, *args) : LK_OK;
}

lk_status lk_check_spheres_cuda(const lk_spheres_check_args *args, lk_target target) {
    return launch(check_kernel,
                  {lk_ceil_div(args->scene.views * args->scene.count, THREADS), THREADS}, target,
                  *args);
}
