/* The backward pass on the GPU. Each sphere's box is walked again, and its sums stay in registers.

   Spheres are sorted by size, so the work is divided level by level: two lanes take one of the
   smallest, a warp takes one of 30 pixels across, and many warps share one that fills the screen.
   Only the last, and views that share spheres, make the order of atomic additions matter. The
   deterministic mode does neither.

   Instruction issue bounds it. Contraction is off, so that it finds the hits that were drawn. */
#include "core/launch.cuh"
#include "spheres/stages.h"

namespace {

using namespace lk;

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int FIRST_SHARED_LEVEL = 5; /* boxes over 65 pixels */

struct backward_job {
    lk_differentiate_args args;
    int first_view;
    bool counting; /* only count the hits of spheres that warps share */
};

__global__
__launch_bounds__(THREADS) void slopes_kernel(const __grid_constant__ lk_differentiate_args args) {
    const lk_sphere_scene &scene = args.call.scene;
    const int row = thread_number() / scene.width;
    if (row < scene.views * scene.height) {
        lk_find_slope(&args, row / scene.height, thread_number() % scene.width, row % scene.height);
    }
}

/* The sum over each run of `lanes` lanes, in all of them. */
__device__ __forceinline__ float team_sum(float value, int lanes) {
    for (int bit = 1; bit < lanes; bit *= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, bit);
    }
    return value;
}

/* One lane's share of one sphere. */
template <int Channels> struct walk {
    int view, first_channel, sphere;
    lk_ball ball;
    float area; /* of Pulsar's box */
    lk_ball_sums sums;
    float to_features[Channels];

    /* Visits pixels first, first + step, ... of the box, counted row by row. */
    __device__ __forceinline__ void visit(const lk_differentiate_args &args, const lk_lens &lens,
                                          lk_box box, int first, int step) {
        constexpr int QUADS = (Channels + 3) / 4;
        const lk_sphere_scene &scene = args.call.scene;
        const float *all_features = lk_sphere_at(scene.features, view, sphere);
        float features[Channels];
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            features[c] = first_channel + c < scene.channels
                              ? __ldg(all_features + (first_channel + c) * scene.features.channel)
                              : 0.0f;
        }
        const int width = box.right - box.left + 1, step_y = step / width,
                  step_x = step - step_y * width;
        const int view_start = view * scene.height * scene.width;
        for (int x = box.left + first % width, y = box.top + first / width; y <= box.bottom;) {
            const int pixel = view_start + y * scene.width + x;
            const auto *slope =
                reinterpret_cast<const float4 *>(args.slopes + int64_t{pixel} * args.slope_floats);
            const float4 head = __ldg(slope);
            float factors[4 * QUADS];
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                const bool exists = quad == 0 || first_channel + 4 * quad < scene.channels;
                const float4 four = exists ? __ldg(slope + 1 + first_channel / 4 + quad) : float4{};
                factors[4 * quad] = four.x;
                factors[4 * quad + 1] = four.y;
                factors[4 * quad + 2] = four.z;
                factors[4 * quad + 3] = four.w;
            }
            const lk_ray ray = lk_ray_of(&lens, x, y);
            const lk_hit hit = lk_hit_of(&lens, ray, ball);
            const bool matters = scene.pulsar_gradient || (hit.score - head.x) * lens.rate > -60.0f;
            if (matters && lk_has_gradient(&args.trace, pixel, sphere, ball, hit)) {
                float shade = 0.0f;
#pragma unroll
                for (int c = 0; c < Channels; c++) {
                    shade = fmaf(factors[c], features[c], shade);
                }
                /* The first chunk of channels also does the geometry, which needs them all. */
                for (int c = Channels; Channels > 3 && first_channel == 0 && c < scene.channels;
                     c++) {
                    shade = fmaf(reinterpret_cast<const float *>(slope + 1)[c],
                                 all_features[c * scene.features.channel], shade);
                }
                const float weight = lk_add_hit_gradient(&sums, &lens, ray, ball, hit,
                                                         {head.x, head.y, head.z, head.w}, shade,
                                                         scene.pulsar_gradient, area == 0.0f);
#pragma unroll
                for (int c = 0; c < Channels; c++) {
                    to_features[c] = fmaf(weight, factors[c], to_features[c]);
                }
            }
            x += step_x;
            y += step_y + (x > box.right ? 1 : 0);
            x -= x > box.right ? width : 0;
        }
    }

    /* The whole warp calls this; `leads` marks the lane that writes for its team. */
    __device__ __forceinline__ void add_to_sphere(const lk_differentiate_args &args, int lanes,
                                                  bool leads, float scale) const {
        const lk_spheres_backward_args &call = args.call;
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            const float sum = team_sum(to_features[c], lanes);
            if (leads && first_channel + c < call.scene.channels) {
                atomicAdd(lk_sphere_at(call.to_features, view, sphere) + first_channel + c,
                          scale * sum);
            }
        }
        const lk_vec3 center = {team_sum(sums.center.x, lanes), team_sum(sums.center.y, lanes),
                                team_sum(sums.center.z, lanes)};
        const float radius = team_sum(sums.radius, lanes), opacity = team_sum(sums.opacity, lanes);
        if (leads && first_channel == 0) {
            const lk_vec3 moved =
                lk_center_gradient(&call.scene, &args.trace.cameras[view], center);
            float *to_center = lk_sphere_at(call.to_centers, view, sphere);
            atomicAdd(to_center, scale * moved.x);
            atomicAdd(to_center + 1, scale * moved.y);
            atomicAdd(to_center + 2, scale * moved.z);
            atomicAdd(lk_sphere_at(call.to_radii, view, sphere), scale * radius);
            if (call.to_opacity.data && ball.opacity == lk_opacity_of(&call.scene, view, sphere)) {
                atomicAdd(lk_sphere_at(call.to_opacity, view, sphere), scale * opacity);
            }
        }
    }
};

__device__ __forceinline__ void write_camera_sums(float *to, const float (&sums)[LK_CAMERA_SUMS]) {
    __shared__ float warp_sums[WARPS][LK_CAMERA_SUMS];
#pragma unroll
    for (int i = 0; i < LK_CAMERA_SUMS; i++) {
        const float sum = warp_sum(sums[i]);
        if (lane_index() == 0) {
            warp_sums[threadIdx.x / WARP][i] = sum;
        }
    }
    __syncthreads();
    if (threadIdx.x < LK_CAMERA_SUMS) {
        float sum = 0.0f;
        for (int warp = 0; warp < WARPS; warp++) {
            sum += warp_sums[warp][threadIdx.x];
        }
        to[threadIdx.x] = sum;
    }
}

/* blockIdx.x counts the views' workers, and blockIdx.y the chunks of channels. */
template <int Channels, bool Orthographic>
__global__ __launch_bounds__(THREADS, Channels > 3 ? 2 : 4) void backward_kernel(
    const __grid_constant__ backward_job job) {
    const lk_differentiate_args &args = job.args;
    const lk_sphere_scene &scene = args.call.scene;
    const int view = job.first_view + static_cast<int>(blockIdx.x) / args.workers;
    const int worker = static_cast<int>(blockIdx.x) % args.workers, lane = lane_index();
    const lk_camera *camera = &args.trace.cameras[view];
    const lk_lens lens = lk_lens_of(&scene, camera, Orthographic);
    const bool wants_camera = args.call.to_cameras && blockIdx.y == 0 && !job.counting;
    float camera_sums[LK_CAMERA_SUMS] = {};

    /* Warps take turns through all levels, the largest spheres first. */
    int64_t turn = worker * WARPS + warp_index();
    for (int level = args.trace.levels - 1; level >= (job.counting ? FIRST_SHARED_LEVEL : 0);
         level--) {
        const lk_run run = lk_level_run(&args.trace, view, level, level + 1);
        const int lanes = level < 3 ? 2 << (level + level / 2) : WARP;
        const int part_bits =
            args.call.deterministic ? 0 : 2 * lk_max(level - FIRST_SHARED_LEVEL + 1, 0);
        const int64_t teams = int64_t{run.end - run.begin} << part_bits,
                      turns = (teams * lanes + WARP - 1) / WARP;
        for (; turn < turns; turn += args.workers * WARPS) {
            const int64_t team = turn * (WARP / lanes) + lane / lanes;
            const bool active = team < teams;
            const uint32_t place =
                run.begin + (active ? static_cast<uint32_t>(team >> part_bits) : 0);
            const int part = static_cast<int>(team & ((1 << part_bits) - 1));
            walk<Channels> mine = {view, static_cast<int>(blockIdx.y) * Channels,
                                   args.trace.spheres[place],
                                   lk_sorted_ball(&scene, &args.trace, &lens, view, place)};
            mine.area = scene.pulsar_gradient ? lk_pulsar_area(&scene, &lens, mine.ball) : 1.0f;
            if (active) {
                mine.visit(args, lens, args.trace.boxes[place], part * lanes + lane % lanes,
                           lanes << part_bits);
            }
            float count = team_sum(mine.sums.count, lanes);
            const bool first_lane = active && lane % lanes == 0, leads = first_lane && count > 0.0f;
            if (job.counting) {
                if (leads) {
                    atomicAdd(&args.counts[place], count);
                }
                continue;
            }
            count = scene.pulsar_gradient && part_bits > 0 ? args.counts[place] : count;
            const float scale = scene.pulsar_gradient ? 1.0f / fmaxf(count, 1.0f) : 1.0f;
            mine.add_to_sphere(args, lanes, leads, scale);
            if (wants_camera) {
                lk_add_camera_terms(
                    camera_sums, &scene, camera, &lens, mine.ball, &mine.sums,
                    scene.pulsar_gradient ? LK_PULSAR_CAMERA_SCALE * mine.area * scale : 1.0f);
                camera_sums[LK_CAMERA_FLOATS] += !first_lane || part > 0 ? 0.0f
                                                 : mine.area == 0.0f     ? count
                                                                         : fminf(count, 1.0f);
            }
        }
        turn -= turns;
    }
    if (wants_camera) {
        write_camera_sums(&args.camera_sums[(view * args.workers + worker) * LK_CAMERA_SUMS],
                          camera_sums);
    }
}

/* A block for each view, and a warp for each sum. */
__global__ __launch_bounds__(LK_CAMERA_SUMS *WARP) void cameras_kernel(
    const __grid_constant__ lk_differentiate_args args) {
    __shared__ float totals[LK_CAMERA_SUMS];
    const int view = static_cast<int>(blockIdx.x), entry = warp_index();
    float sum = 0.0f;
#pragma unroll 8
    for (int worker = lane_index(); worker < args.workers; worker += WARP) {
        sum += args.camera_sums[(view * args.workers + worker) * LK_CAMERA_SUMS + entry];
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) {
        totals[entry] = sum;
    }
    __syncthreads();
    if (threadIdx.x < LK_CAMERA_FLOATS) {
        args.call.to_cameras[view * LK_CAMERA_FLOATS + threadIdx.x] =
            lk_camera_gradient(&args.call.scene, totals[threadIdx.x], totals[LK_CAMERA_FLOATS]);
    }
}

template <int Channels>
lk_status walk_spheres(const lk_differentiate_args &args, lk_target target) {
    const lk_sphere_scene &scene = args.call.scene;
    const auto kernel =
        scene.orthographic ? backward_kernel<Channels, true> : backward_kernel<Channels, false>;
    const int together = args.call.deterministic ? 1 : scene.views;
    if (scene.pulsar_gradient && !args.call.deterministic) {
        LK_TRY(lk_zero(args.counts, sizeof(float) * scene.views * scene.count, target));
        LK_TRY(launch(kernel, {scene.views * args.workers, THREADS}, target,
                      backward_job{args, 0, true}));
    }
    for (int first = 0; first < scene.views; first += together) {
        LK_TRY(launch(kernel,
                      {together * args.workers, THREADS, 0, lk_ceil_div(scene.channels, Channels)},
                      target, backward_job{args, first, false}));
    }
    return LK_OK;
}

} // namespace

lk_status lk_differentiate_spheres_cuda(const lk_differentiate_args *args, lk_target target) {
    const lk_sphere_scene &scene = args->call.scene;
    LK_TRY(launch(slopes_kernel,
                  {lk_ceil_div(scene.views * scene.height * scene.width, THREADS), THREADS}, target,
                  *args));
    LK_TRY(scene.channels <= 3 ? walk_spheres<3>(*args, target) : walk_spheres<16>(*args, target));
    return args->call.to_cameras
               ? launch(cameras_kernel, {scene.views, LK_CAMERA_SUMS * WARP}, target, *args)
               : LK_OK;
}
