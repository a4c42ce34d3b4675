/* The backward pass on the GPU. Each sphere's box is walked again, and its sums stay in registers.

   Spheres are sorted by size, so the work is divided level by level: two lanes take one of the
   smallest, a warp takes one of 30 pixels across, skipping tiles where it is hidden, and many warps
   share one that fills the screen. Only the last, and views that share spheres, make the order of
   atomic additions matter. The deterministic mode does neither.

   A hit takes about 150 instructions.
   Contraction is off, so that it finds the hits that were drawn. */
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
    lk_clear_sums(&args, thread_number(), int64_t{gridDim.x} * THREADS);
    const int row = thread_number() / scene.width;
    if (row < scene.views * scene.height) {
        lk_find_slope(&args, row / scene.height, thread_number() % scene.width, row % scene.height);
    }
}

/* One lane's share of one sphere. */
template <int Channels, bool Pulsar> struct walk {
    int view, first_channel, sphere;
    lk_ball ball;
    float area; /* of Pulsar's box */
    lk_ball_sums sums;
    float features[Channels], to_features[Channels];

    __device__ __forceinline__ void load_features(const lk_sphere_scene &scene) {
        const float *all = lk_sphere_at(scene.features, view, sphere);
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            const int channel = first_channel + c;
            features[c] =
                channel < scene.channels ? __ldg(all + channel * scene.features.channel) : 0.0f;
        }
    }

    __device__ __forceinline__ void add_pixel(const lk_differentiate_args &args,
                                              const lk_lens &lens, int x, int y) {
        constexpr int QUADS = (Channels + 3) / 4;
        const lk_sphere_scene &scene = args.call.scene;
        const int pixel = (view * scene.height + y) * scene.width + x;
        const lk_ray ray = lk_ray_of(&lens, x, y);
        const lk_hit hit = lk_hit_of(&lens, ray, ball);
        if (!lk_has_gradient(&args.trace, pixel, sphere, ball, hit, Pulsar)) {
            return;
        }
        const int quads = Channels > 3 ? args.slope_floats / 4 : 2;
        const auto *slope = reinterpret_cast<const float4 *>(args.slopes) + int64_t{pixel} * quads;
        const float4 head = __ldg(slope);
        float factors[4 * QUADS], shade = 0.0f;
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const bool exists = quad == 0 || first_channel + 4 * quad < scene.channels;
            const float4 four = exists ? __ldg(slope + 1 + first_channel / 4 + quad) : float4{};
            factors[4 * quad] = four.x;
            factors[4 * quad + 1] = four.y;
            factors[4 * quad + 2] = four.z;
            factors[4 * quad + 3] = four.w;
        }
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            shade = fmaf(factors[c], features[c], shade);
        }
        /* The first chunk of channels also does the geometry, which needs them all. */
        for (int c = Channels; Channels > 3 && first_channel == 0 && c < scene.channels; c++) {
            shade =
                fmaf(reinterpret_cast<const float *>(slope + 1)[c],
                     lk_sphere_at(scene.features, view, sphere)[c * scene.features.channel], shade);
        }
        const float weight =
            lk_add_hit_gradient(&sums, &lens, ray, ball, hit, {head.x, head.y, head.z, head.w},
                                shade, Pulsar, Pulsar && area == 0.0f);
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            to_features[c] = fmaf(weight, factors[c], to_features[c]);
        }
    }

    /* Pixels first, first + step, ... of a small box, counted row by row. */
    __device__ __forceinline__ void visit_pixels(const lk_differentiate_args &args,
                                                 const lk_lens &lens, lk_box box, int first,
                                                 int step) {
        const int width = box.right - box.left + 1, count = width * (box.bottom - box.top + 1);
        const float inverse_width = lk_inverse(static_cast<float>(width));
        for (int i = first; i < count; i += step) {
            const int row = static_cast<int>((static_cast<float>(i) + 0.5f) * inverse_width);
            add_pixel(args, lens, box.left + i - row * width, box.top + row);
        }
    }

    /* The whole warp takes tiles part, part + parts, ... of a large box, but not those where the
       sphere is hidden. */
    __device__ __forceinline__ void visit_tiles(const lk_differentiate_args &args,
                                                const lk_lens &lens, lk_box box, int part,
                                                int parts) {
        const int lane = lane_index(), left = box.left / LK_TILE_WIDTH,
                  top = box.top / LK_TILE_HEIGHT;
        const int width = box.right / LK_TILE_WIDTH - left + 1,
                  count = width * (box.bottom / LK_TILE_HEIGHT - top + 1);
        const float horizon = lk_sphere_horizon(&lens, Pulsar, ball);
        for (int first = part; first < count; first += WARP * parts) {
            const int tile = first + lane * parts, column = left + tile % width,
                      row = top + tile / width;
            const bool shows =
                tile < count &&
                args.trace.horizons[lk_tile_index(&args.call.scene, view, column, row)] >= horizon;
            for (uint32_t shown = __ballot_sync(ALL_LANES, shows); shown != 0; shown &= shown - 1) {
                const int both =
                    __shfl_sync(ALL_LANES, row << 16 | column, __ffs(static_cast<int>(shown)) - 1);
                const int x = (both & 0xffff) * LK_TILE_WIDTH + lane % LK_TILE_WIDTH;
                const int y = (both >> 16) * LK_TILE_HEIGHT + lane / LK_TILE_WIDTH;
                if (x <= box.right && y <= box.bottom) {
                    add_pixel(args, lens, x, y);
                }
            }
        }
    }

    /* Leaves each run of `lanes` lanes with its totals, but for the sums of the rays. */
    __device__ __forceinline__ void add_up(int lanes) {
#pragma unroll 1
        for (int bit = 1; bit < lanes; bit *= 2) {
            const auto add = [bit](float &sum) { sum += __shfl_xor_sync(ALL_LANES, sum, bit); };
#pragma unroll
            for (int c = 0; c < Channels; c++) {
                add(to_features[c]);
            }
            add(sums.center.x);
            add(sums.center.y);
            add(sums.center.z);
            add(sums.radius);
            add(sums.opacity);
            add(sums.count);
        }
    }

    __device__ __forceinline__ void add_to_sphere(const lk_differentiate_args &args,
                                                  float scale) const {
        const lk_spheres_backward_args &call = args.call;
        float *to_channels = lk_sphere_at(call.to_features, view, sphere) + first_channel;
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            if (first_channel + c < call.scene.channels) {
                atomicAdd(to_channels + c, scale * to_features[c]);
            }
        }
        if (first_channel == 0) {
            const lk_vec3 moved =
                lk_center_gradient(&call.scene, &args.trace.cameras[view], sums.center);
            float *to_center = lk_sphere_at(call.to_centers, view, sphere);
            atomicAdd(to_center, scale * moved.x);
            atomicAdd(to_center + 1, scale * moved.y);
            atomicAdd(to_center + 2, scale * moved.z);
            atomicAdd(lk_sphere_at(call.to_radii, view, sphere), scale * sums.radius);
            if (call.to_opacity.data && ball.opacity == lk_opacity_of(&call.scene, view, sphere)) {
                atomicAdd(lk_sphere_at(call.to_opacity, view, sphere), scale * sums.opacity);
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
template <int Channels, bool Orthographic, bool Pulsar>
__global__ __launch_bounds__(THREADS, Channels > 3 ? 2 : 5) void backward_kernel(
    const __grid_constant__ backward_job job) {
    const lk_differentiate_args &args = job.args;
    const lk_sphere_scene &scene = args.call.scene;
    const int view = job.first_view + static_cast<int>(blockIdx.x) / args.workers;
    const int worker = static_cast<int>(blockIdx.x) % args.workers, lane = lane_index();
    const lk_camera *camera = &args.trace.cameras[view];
    const lk_lens lens = lk_lens_of(&scene, camera, Orthographic);
    const bool wants_camera = args.call.to_cameras && blockIdx.y == 0 && !job.counting;
    __shared__ float all_camera_sums[THREADS][LK_CAMERA_SUMS]; /* registers are scarcer */
    auto &camera_sums = all_camera_sums[threadIdx.x];
    for (float &sum : camera_sums) {
        sum = 0.0f;
    }

    /* Warps take turns through all levels, the largest spheres first. */
    int64_t turn = worker * WARPS + warp_index();
    for (int level = args.trace.levels - 1; level >= (job.counting ? FIRST_SHARED_LEVEL : 0);
         level--) {
        const lk_run run = lk_level_run(&args.trace, view, level, level + 1);
        const int lane_bits = lk_min(level + 1 + level / 3, 5), lanes = 1 << lane_bits;
        const int part_bits =
            args.call.deterministic ? 0 : 2 * lk_max(level - FIRST_SHARED_LEVEL + 1, 0);
        const int64_t teams = int64_t{run.end - run.begin} << part_bits,
                      turns = (teams * lanes + WARP - 1) / WARP;
        for (; turn < turns; turn += args.workers * WARPS) {
            const int64_t team = (turn * WARP + lane) >> lane_bits;
            const bool active = team < teams;
            const uint32_t place =
                run.begin + (active ? static_cast<uint32_t>(team >> part_bits) : 0);
            const int part = static_cast<int>(team & ((1 << part_bits) - 1));
            walk<Channels, Pulsar> mine = {
                view, Channels > 3 ? static_cast<int>(blockIdx.y) * Channels : 0,
                args.trace.spheres[place], lk_sorted_ball(&scene, &args.trace, &lens, view, place)};
            mine.area = Pulsar ? lk_pulsar_area(&scene, &lens, mine.ball) : 1.0f;
            mine.load_features(scene);
            if (lanes == WARP) {
                mine.visit_tiles(args, lens, args.trace.boxes[place], part, 1 << part_bits);
            } else if (active) {
                mine.visit_pixels(args, lens, args.trace.boxes[place], lane & (lanes - 1), lanes);
            }
            mine.add_up(lanes);
            float count = mine.sums.count;
            const bool first_lane = active && (lane & (lanes - 1)) == 0,
                       leads = first_lane && count > 0.0f;
            if (job.counting) {
                if (leads) {
                    atomicAdd(&args.counts[place], count);
                }
                continue;
            }
            count = Pulsar && part_bits > 0 ? args.counts[place] : count;
            const float scale = Pulsar ? 1.0f / fmaxf(count, 1.0f) : 1.0f;
            if (leads) {
                mine.add_to_sphere(args, scale);
            } else {
                mine.sums.center = {}; /* the leader adds the team's to the camera */
            }
            if (wants_camera) {
                lk_add_camera_terms(camera_sums, &scene, camera, &lens, mine.ball, &mine.sums,
                                    Pulsar ? LK_PULSAR_CAMERA_SCALE * mine.area * scale : 1.0f);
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
        lk_write_camera_gradient(&args.call, view, static_cast<int>(threadIdx.x),
                                 totals[threadIdx.x], totals[LK_CAMERA_FLOATS]);
    }
}

template <int Channels>
lk_status walk_spheres(const lk_differentiate_args &args, lk_target target) {
    const lk_sphere_scene &scene = args.call.scene;
    void (*const kernels[2][2])(backward_job) = {
        {backward_kernel<Channels, false, false>, backward_kernel<Channels, false, true>},
        {backward_kernel<Channels, true, false>, backward_kernel<Channels, true, true>}};
    const auto kernel = kernels[scene.orthographic][scene.pulsar_gradient];
    const int together = args.call.deterministic ? 1 : scene.views;
    if (scene.pulsar_gradient && !args.call.deterministic) {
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
    LK_TRY(launch(
        slopes_kernel,
        {lk_max(lk_ceil_div(scene.views * scene.height * scene.width, THREADS), args->workers),
         THREADS},
        target, *args));
    LK_TRY(scene.channels <= 3 ? walk_spheres<3>(*args, target) : walk_spheres<16>(*args, target));
    return args->call.to_cameras
               ? launch(cameras_kernel, {scene.views, LK_CAMERA_SUMS * WARP}, target, *args)
               : LK_OK;
}
