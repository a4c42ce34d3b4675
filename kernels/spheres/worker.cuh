/* What both kernels of the backward pass do before and after they walk a sphere's box: prepare it
   in shared memory, and turn its sums into its gradients and the camera's. */
#ifndef LK_SPHERES_WORKER_CUH
#define LK_SPHERES_WORKER_CUH

#include "spheres/walk.cuh"

namespace lk {

constexpr int BATCH = 128; /* spheres that a block prepares at once */

/* With one view, each gradient is stored once and nothing needs clearing. */
__device__ __forceinline__ bool accumulates(const lk_differentiate_args &args) {
    return args.call.scene.views > 1;
}

/* A block, which works on one view and one layer of quads. */
template <int Quads, bool Orthographic, terms Terms> struct worker {
    using walker = walk<Quads, Terms>;
    static constexpr int CAMERA_SUMS = walker::PLAIN ? LK_POSE_FLOATS : LK_CAMERA_SUMS;
    using camera_row = float[CAMERA_SUMS | 1]; /* odd, to spread the banks */

    union slot {
        subject<Quads> before;
        totals<Quads> after;
        float4 padding[sizeof(totals<Quads>) / sizeof(float4) | 1]; /* odd, likewise */
    };

    struct shared_memory {
        slot slots[BATCH];
        camera_row camera_sums[BATCH];
        int next_turn;
    };

    const lk_differentiate_args &args;
    int view;
    int first_quad = Quads > 1 ? static_cast<int>(blockIdx.y) * Quads : 0;
    lk_lens lens = lens_of<Orthographic>(args.trace, view);

    __device__ __forceinline__ const lk_camera &camera() const {
        return args.trace.views[view].camera;
    }

    __device__ __forceinline__ subject<Quads> prepare(int sphere) const {
        const lk_sphere_scene &scene = args.call.scene;
        subject<Quads> ready = {};
#pragma unroll
        for (int i = walker::FIRST_SLOT; i < 4 * Quads; i++) {
            ready.features[i] = feature_of(scene, view, sphere, 4 * first_quad + i - 1);
        }
        const lk_binned binned = lk_bin(&scene, &camera(), &lens, view, sphere);
        const lk_ball ball = lk_ball_at(&lens, binned.placed, lk_opacity_of(&scene, view, sphere));
        ready.aim = ball.aim;
        ready.size = ball.size;
        ready.distance = ball.distance;
        ready.opacity = ball.opacity;
        ready.box = binned.box;
        ready.sphere = sphere;
        ready.frozen = walker::PULSAR && lk_pulsar_area(&scene, &lens, binned.placed) == 0.0f;
        return ready;
    }

    /* Into how many each sphere of a level is cut. */
    __device__ __forceinline__ int parts_at(int level, lk_run run) const {
        const int most = 1 << 2 * lk_max(level - LK_FIRST_SHARED_LEVEL + 1, 0);
        return lk_max(
            lk_min(args.level_parts / lk_max(static_cast<int>(run.end - run.begin), 1), most), 1);
    }

    __device__ __forceinline__ totals<Quads> *level_parts(int level) const {
        static_assert(sizeof(totals<Quads>) == sizeof(float) * (LK_BALL_SUMS + 1 + 4 * Quads));
        const int64_t layer = int64_t{first_quad / Quads} * args.call.scene.views + view;
        return reinterpret_cast<totals<Quads> *>(args.parts) +
               (layer * (args.trace.levels - LK_FIRST_SHARED_LEVEL) + level -
                LK_FIRST_SHARED_LEVEL) *
                   args.level_parts;
    }

    __device__ __forceinline__ void put(float *to, float value) const {
        if (accumulates(args)) {
            atomicAdd(to, value);
        } else {
            *to = value;
        }
    }

    /* A sphere that is not `drawn` may be NaN, and gets zeros. */
    __device__ __forceinline__ void conclude(int sphere, bool drawn, const totals<Quads> &found,
                                             float *camera_sums) const {
        const lk_spheres_backward_args &call = args.call;
        totals<Quads> sums = {};
        if (drawn) {
            walker::copy(sums, found);
        } else if (accumulates(args)) {
            return;
        }
        const float scale = walker::PULSAR ? 1.0f / fmaxf(sums.ball.count, 1.0f) : 1.0f;
        float *to_features = lk_sphere_at(call.to_features, view, sphere);
#pragma unroll
        for (int i = walker::FIRST_SLOT; i < 4 * Quads; i++) {
            if (const int channel = 4 * first_quad + i - 1;
                channel >= 0 && channel < call.scene.channels) {
                put(to_features + channel, scale * sums.features[i]);
            }
        }
        if (first_quad > 0) {
            return;
        }
        lk_vec3 moved = {};
        const float opacity = lk_opacity_of(&call.scene, view, sphere);
        if (drawn) {
            const lk_placed placed = lk_place(&call.scene, &camera(), view, sphere);
            const lk_vec3 seen =
                lk_aim_gradient(&lens, lk_ball_at(&lens, placed, opacity), &sums.ball);
            moved = lk_center_gradient(&call.scene, &camera(), seen);
            const float area = walker::PULSAR ? lk_pulsar_area(&call.scene, &lens, placed) : 1.0f;
            const float share = walker::PULSAR ? LK_PULSAR_CAMERA_SCALE * area * scale : 1.0f;
            if (call.to_cameras) {
                lk_add_pose_terms(camera_sums, lk_rotate_to_world(&camera(), placed.center), seen,
                                  moved, share);
                if constexpr (!walker::PLAIN) {
                    lk_add_lens_terms(camera_sums, &lens, &sums.ball, area, share);
                }
            }
        }
        float *to_center = lk_sphere_at(call.to_centers, view, sphere);
        put(to_center, scale * moved.x);
        put(to_center + 1, scale * moved.y);
        put(to_center + 2, scale * moved.z);
        put(lk_sphere_at(call.to_radii, view, sphere), scale * sums.ball.radius);
        if (!walker::PLAIN && call.to_opacity.data) {
            put(lk_sphere_at(call.to_opacity, view, sphere),
                opacity >= 0.0f && opacity <= 1.0f ? scale * sums.ball.opacity : 0.0f);
        }
    }

    static __device__ __forceinline__ void clear_camera_sums(shared_memory &shared) {
        for (int i = 0; threadIdx.x < BATCH && i < CAMERA_SUMS; i++) {
            shared.camera_sums[threadIdx.x][i] = 0.0f;
        }
    }

    __device__ __forceinline__ float *camera_sum(int entry, int number) const {
        return &args.camera_sums[(view * LK_CAMERA_SUMS + entry) *
                                     (args.small_workers + args.large_workers) +
                                 number];
    }

    __device__ __forceinline__ void write_camera_sums(const shared_memory &shared,
                                                      int number) const {
        if (!args.call.to_cameras || first_quad > 0) {
            return;
        }
        __syncthreads();
        for (unsigned entry = warp_index(); entry < LK_CAMERA_SUMS; entry += blockDim.x / WARP) {
            float sum = 0.0f;
            for (int row = lane_index(); entry < CAMERA_SUMS && row < BATCH; row += WARP) {
                sum += shared.camera_sums[row][entry];
            }
            sum = warp_sum(sum);
            if (lane_index() == 0) {
                *camera_sum(entry, number) = sum;
            }
        }
    }
};

} // namespace lk

#endif
