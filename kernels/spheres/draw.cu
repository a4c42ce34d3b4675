/* Drawing on the GPU, with no atomics and no order by depth.

   A warp owns a tile of 8x4 pixels and a lane one pixel. The warp scans the tile's runs of sorted
   boxes and queues those that touch it. It then takes 32 spheres at a time: each lane puts one in
   shared memory, twelve ballots tell every lane which boxes hold its pixel, and the lane blends
   just those. Spheres too deep to matter to any pixel of the tile are dropped before that.

   A hit takes about 70 instructions.
   Contraction is off, so that the backward pass finds the same hits.
 */
#include "core/launch.cuh"
#include "spheres/stages.h"

namespace {

using namespace lk;

constexpr int MAX_WARPS = 4;
static_assert(LK_TILE_PIXELS == WARP && 2 * LK_MAX_LEVELS <= WARP);

/* An entry for each of 32 spheres, so that lanes read any of them without bank conflicts. */
template <int Channels> struct alignas(8) batch {
    uint32_t queue[2 * WARP];
    float x[WARP], y[WARP], z[WARP], radius[WARP], opacity[WARP], distance[WARP];
    int sphere[WARP];
    float features[Channels][WARP];
};

/* The largest in the warp, of floats of either sign. */
__device__ __forceinline__ float warp_max(float value) {
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    return __int_as_float(flip(__reduce_max_sync(ALL_LANES, flip(__float_as_int(value)))));
}

/* `Extras` adds tracking, counting and the limit on hits. */
template <int Channels, bool Orthographic, bool Extras> struct tile {
    const lk_draw_args &args;
    batch<Channels> &shared;
    uint64_t *tracked; /* this lane's list */
    int view, first_channel;
    lk_box box;
    lk_lens lens;
    lk_ray ray;
    lk_pixel pixel;
    uint64_t last_tracked;
    float sums[Channels];

    /* A bit for each sphere of the batch whose box holds this lane's pixel. */
    __device__ __forceinline__ uint32_t load_batch(int count, bool may_skip) {
        const lk_sphere_scene &scene = args.call.scene;
        const int lane = lane_index();
        const float negligible = -warp_max(-lk_negligible_score(&scene, &lens, pixel.blend));
        const uint32_t deepest =
            Extras && scene.track > 0
                ? __reduce_max_sync(ALL_LANES, static_cast<uint32_t>(last_tracked >> 32))
                : 0;
        lk_box mine = {0, 0, -1, -1};
        if (lane < count) {
            const uint32_t place = shared.queue[lane];
            const int sphere = args.trace.spheres[place];
            const lk_box found = args.trace.boxes[place];
            const lk_ball ball = lk_sorted_ball(&scene, &args.trace, &lens, view, place);
            const float nearest = lk_nearest_depth(&lens, ball);
            if (!may_skip || lk_score(&lens, ball.opacity, nearest) >= negligible ||
                (Extras && lk_rank(nearest, 0) >> 32 <= deepest)) {
                mine = found;
                const float *features = lk_sphere_at(scene.features, view, sphere) +
                                        first_channel * scene.features.channel;
#pragma unroll
                for (int c = 0; c < Channels; c++) {
                    shared.features[c][lane] = first_channel + c < scene.channels
                                                   ? __ldg(features + c * scene.features.channel)
                                                   : 0.0f;
                }
                shared.x[lane] = ball.center.x;
                shared.y[lane] = ball.center.y;
                shared.z[lane] = ball.center.z;
                shared.radius[lane] = ball.radius;
                shared.opacity[lane] = ball.opacity;
                shared.distance[lane] = ball.distance;
                shared.sphere[lane] = sphere;
            }
        }
        uint32_t in_column = 0, in_row = 0;
#pragma unroll
        for (int i = 0; i < LK_TILE_WIDTH; i++) {
            const uint32_t held =
                __ballot_sync(ALL_LANES, mine.left <= box.left + i && box.left + i <= mine.right);
            in_column = lane % LK_TILE_WIDTH == i ? held : in_column;
        }
#pragma unroll
        for (int i = 0; i < LK_TILE_HEIGHT; i++) {
            const uint32_t held =
                __ballot_sync(ALL_LANES, mine.top <= box.top + i && box.top + i <= mine.bottom);
            in_row = lane / LK_TILE_WIDTH == i ? held : in_row;
        }
        __syncwarp();
        return in_column & in_row;
    }

    __device__ __forceinline__ void blend_batch(int count, bool may_skip) {
        const int track = args.call.scene.track;
        for (uint32_t left = load_batch(count, may_skip); left != 0; left &= left - 1) {
            const int i = __ffs(static_cast<int>(left)) - 1;
            const lk_ball ball = {{shared.x[i], shared.y[i], shared.z[i]},
                                  shared.radius[i],
                                  shared.opacity[i],
                                  shared.distance[i]};
            const lk_hit hit = lk_hit_of(&lens, ray, ball);
            if (!hit.found ||
                (Extras && lk_rank(lk_key_of(ball), shared.sphere[i]) > pixel.limit)) {
                continue;
            }
            const lk_share share = lk_blend_hit(&pixel.blend, &lens, ball, hit);
#pragma unroll
            for (int c = 0; c < Channels; c++) {
                sums[c] = fmaf(sums[c], share.keep, share.weight * shared.features[c][i]);
            }
            if constexpr (Extras) {
                pixel.hits++;
                pixel.largest_key = fmaxf(pixel.largest_key, lk_key_of(ball));
                if (const uint64_t rank = lk_rank(hit.depth, shared.sphere[i]);
                    rank < last_tracked) {
                    lk_track(tracked, WARP, track, rank);
                    last_tracked = tracked[(track - 1) * WARP];
                }
            }
        }
        __syncwarp();
    }

    __device__ __forceinline__ void reset() {
        pixel.blend = lk_empty_blend(&lens);
        pixel.hits = 0;
        pixel.largest_key = -1.0f;
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            sums[c] = 0.0f;
        }
        for (int slot = 0; Extras && slot < args.call.scene.track; slot++) {
            tracked[slot * WARP] = LK_NO_RANK;
        }
        last_tracked = Extras && args.call.scene.track > 0 ? LK_NO_RANK : 0;
    }

    /* Lane n holds run n. The largest spheres go first, as they hide the most. */
    __device__ __forceinline__ void blend_all(lk_run run, bool may_skip) {
        const int lane = lane_index();
        uint32_t runs_left = __ballot_sync(ALL_LANES, run.begin < run.end), next = 0, end = 0;
        int queued = 0;
        reset();
        do {
            while (queued < WARP && (next < end || runs_left != 0)) {
                if (next >= end) {
                    const int number = WARP - 1 - __clz(static_cast<int>(runs_left));
                    runs_left ^= 1u << number;
                    next = __shfl_sync(ALL_LANES, run.begin, number);
                    end = __shfl_sync(ALL_LANES, run.end, number);
                }
                const bool touches =
                    next + lane < end && lk_boxes_meet(args.trace.boxes[next + lane], box);
                const uint32_t touching = __ballot_sync(ALL_LANES, touches);
                if (touches) {
                    shared.queue[queued + __popc(touching & ((1u << lane) - 1))] = next + lane;
                }
                queued += __popc(touching);
                next += WARP;
            }
            __syncwarp();
            if (queued > 0) {
                blend_batch(lk_min(queued, WARP), may_skip);
            }
            queued -= WARP;
            if (lane < queued) {
                shared.queue[lane] = shared.queue[WARP + lane];
            }
            __syncwarp();
        } while (queued >= 0);
    }
};

template <int Channels, bool Orthographic, bool Extras>
__global__ __launch_bounds__(MAX_WARPS *WARP, Channels > 3 ? 3 : 5) void draw_kernel(
    const __grid_constant__ lk_draw_args args) {
    const lk_sphere_scene &scene = args.call.scene;
    const int warps = static_cast<int>(blockDim.x / WARP), warp = warp_index(), lane = lane_index();
    const int rows = lk_ceil_div(scene.height, LK_TILE_HEIGHT * warps);
    const int columns = lk_ceil_div(scene.width, LK_TILE_WIDTH),
              block = static_cast<int>(blockIdx.x);
    const lk_box box = lk_tile_at(block % columns, block / columns % rows * warps + warp);
    if (box.top >= scene.height) {
        return;
    }
    const int view = block / columns / rows;
    const int x = box.left + lane % LK_TILE_WIDTH, y = box.top + lane / LK_TILE_WIDTH;
    auto *batches = &dynamic_shared<batch<Channels>>();
    uint64_t *tracked =
        reinterpret_cast<uint64_t *>(batches + warps) + warp * scene.track * WARP + lane;
    const lk_run run = lk_tile_run(&scene, &args.trace, view, box, lane);
    const lk_lens lens = lk_lens_of(&scene, &args.trace.cameras[view], Orthographic);
    tile<Channels, Orthographic, Extras> mine = {
        args, batches[warp],         tracked, view, static_cast<int>(blockIdx.y) * Channels, box,
        lens, lk_ray_of(&lens, x, y)};
    mine.pixel.tracked = tracked;

    /* A trial that settles every lane is also the final blend. */
    lk_limit_search search = lk_start_search(&scene);
    const bool limited = Extras && scene.max_hits > 0;
    do {
        mine.pixel.limit = search.trial;
        mine.blend_all(run, !Extras || !(limited || lk_counts_hits(&args.call)));
        if (limited) {
            lk_narrow_search(&search, mine.pixel.hits, scene.max_hits);
        }
    } while (limited && !__all_sync(ALL_LANES, search.settled));

    const float horizon = warp_max(lk_pixel_horizon(&lens, Extras && scene.pulsar_gradient,
                                                    mine.pixel.blend.top, mine.last_tracked));
    if (lane == 0 && mine.first_channel == 0) {
        args.trace.horizons[lk_tile_index(&scene, view, x / LK_TILE_WIDTH, y / LK_TILE_HEIGHT)] =
            horizon;
    }
    if (x < scene.width && y < scene.height) {
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            if (mine.first_channel + c < scene.channels) {
                lk_write_channel(&args.call, view, x, y, mine.first_channel + c, mine.pixel.blend,
                                 mine.sums[c]);
            }
        }
        if (mine.first_channel == 0) {
            lk_write_pixel(&args, &lens, view, x, y, mine.pixel);
        }
    }
}

template <int Channels> lk_status draw(const lk_draw_args &args, lk_target target) {
    const lk_sphere_scene &scene = args.call.scene;
    const bool extras = scene.track > 0 || scene.max_hits > 0 || lk_counts_hits(&args.call);
    void (*const kernels[2][2])(lk_draw_args) = {
        {draw_kernel<Channels, false, false>, draw_kernel<Channels, false, true>},
        {draw_kernel<Channels, true, false>, draw_kernel<Channels, true, true>}};
    const int warps = scene.track <= 32 ? MAX_WARPS : 1; /* within 48 KB of shared memory */
    const int blocks = scene.views * lk_ceil_div(scene.width, LK_TILE_WIDTH) *
                       lk_ceil_div(scene.height, LK_TILE_HEIGHT * warps);
    const size_t bytes = warps * (sizeof(batch<Channels>) + sizeof(uint64_t) * scene.track * WARP);
    return launch(kernels[scene.orthographic][extras],
                  {blocks, warps * WARP, bytes, lk_ceil_div(scene.channels, Channels)}, target,
                  args);
}

} // namespace

lk_status lk_draw_spheres_cuda(const lk_draw_args *args, lk_target target) {
    const int channels = args->call.scene.channels;
    return channels <= 3 ? draw<3>(*args, target) : draw<16>(*args, target);
}
