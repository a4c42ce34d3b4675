/* A lane's part in walking one sphere's box again, for the backward pass. Its sums stay in
   registers. */
#ifndef LK_SPHERES_WALK_CUH
#define LK_SPHERES_WALK_CUH

#include "spheres/device.cuh"

namespace lk {

/* Which terms a kernel computes. PLAIN has none for opacity, depth, intrinsics or a limit on hits.
 */
enum class terms { PLAIN, FULL, PULSAR };

/* Slot 0 of a pixel's quads is its base, so channel c has slot c + 1. */
template <int Quads> struct alignas(16) subject {
    lk_vec3 aim;
    float size, distance, opacity;
    lk_box box;
    float features[4 * Quads];
    int sphere;
    int part, parts; /* the share of a large box's tiles to take */
    bool frozen;
};

template <int Quads> struct alignas(16) totals {
    float features[4 * Quads];
    lk_ball_sums ball;
};

template <int Quads, terms Terms> struct walk {
    static constexpr bool PULSAR = Terms == terms::PULSAR, PLAIN = Terms == terms::PLAIN;
    static constexpr int FIRST_SLOT = Quads == 1 ? 1 : 0;

    const lk_differentiate_args &args;
    const lk_lens &lens;
    int view, first_quad;
    subject<Quads> of;
    lk_ball ball = lk_ball_from(&lens, of.aim, of.size, of.distance, of.opacity);
    totals<Quads> sums = {};

    /* Calls `visit` with each pair of the same sum in `a` and `b`, if this kernel has it. */
    template <typename A, typename B, typename Visit>
    static __device__ __forceinline__ void for_sums(A &a, B &b, Visit visit) {
#pragma unroll
        for (int slot = FIRST_SLOT; slot < 4 * Quads; slot++) {
            visit(a.features[slot], b.features[slot]);
        }
        visit(a.ball.across.x, b.ball.across.x);
        visit(a.ball.across.y, b.ball.across.y);
        visit(a.ball.across.z, b.ball.across.z);
        visit(a.ball.along, b.ball.along);
        visit(a.ball.radius, b.ball.radius);
        if constexpr (!PLAIN) {
            visit(a.ball.opacity, b.ball.opacity);
            visit(a.ball.a, b.ball.a);
            visit(a.ball.b, b.ball.b);
            visit(a.ball.aa, b.ball.aa);
            visit(a.ball.bb, b.ball.bb);
        }
        if constexpr (PULSAR) {
            visit(a.ball.count, b.ball.count);
        }
    }

    static __device__ __forceinline__ void copy(totals<Quads> &to, const totals<Quads> &from) {
        for_sums(to, from, [](float &sum, float value) { sum = value; });
    }

    /* A pixel whose loads are under way. */
    struct pending {
        int pixel;
        float x, y;
        float2 state;
        float4 head;
        uint64_t last_tracked;
    };

    __device__ __forceinline__ pending begin(int pixel, float x, float y) const {
        return {pixel,
                x,
                y,
                __ldg(reinterpret_cast<const float2 *>(args.trace.pixels) + pixel),
                load_quad(0, pixel),
                PULSAR ? __ldg(args.trace.last_tracked + pixel) : 0};
    }

    __device__ __forceinline__ float4 load_quad(int quad, int pixel) const {
        const int64_t plane = Quads > 1 ? lk_pixel_count(&args.call.scene) : 0;
        return __ldg(reinterpret_cast<const float4 *>(args.slopes) + (first_quad + quad) * plane +
                     pixel);
    }

    /* `Regular` promises that the hit is not tiny, and that the pixel's divisor is not floored. */
    template <bool Regular> __device__ __forceinline__ void finish(const pending &at) {
        const lk_sphere_scene &scene = args.call.scene;
        const lk_ray ray = lk_ray_of(&lens, at.x, at.y);
        lk_ball met = ball;
        met.flat_squared = Regular ? -INFINITY : ball.flat_squared;
        const lk_hit hit = lk_hit_of(&lens, ray, met);
        if (!hit.found || (PULSAR && lk_rank(hit.depth, of.sphere) > at.last_tracked) ||
            (!PLAIN && !lk_was_blended(&args.trace, &lens, at.pixel, of.sphere, ball))) {
            return;
        }
        float factors[4 * Quads], shade = 0.0f;
#pragma unroll
        for (int quad = 0; quad < Quads; quad++) {
            const float4 four = quad == 0                        ? at.head
                                : first_quad + quad < args.quads ? load_quad(quad, at.pixel)
                                                                 : float4{};
            factors[4 * quad] = four.x;
            factors[4 * quad + 1] = four.y;
            factors[4 * quad + 2] = four.z;
            factors[4 * quad + 3] = four.w;
        }
#pragma unroll
        for (int slot = FIRST_SLOT; slot < 4 * Quads; slot++) {
            shade = fmaf(factors[slot], of.features[slot], shade);
        }
        /* The first layer of quads also does the geometry, which needs them all. */
        for (int quad = Quads; Quads > 1 && first_quad == 0 && quad < args.quads; quad++) {
            const float4 four = load_quad(quad, at.pixel);
            const float others[] = {four.x, four.y, four.z, four.w};
            for (int i = 0; i < 4; i++) {
                shade =
                    fmaf(others[i], feature_of(scene, view, of.sphere, 4 * quad + i - 1), shade);
            }
        }
        lk_pixel_slope slope = {at.state.x, Regular ? 1.0f : at.state.y, factors[0], 0.0f};
        if (!PLAIN && args.call.depth_gradient.data) {
            slope.depth = __ldg(args.depth_slopes + at.pixel);
        }
        const float weight = lk_add_hit_gradient(&sums.ball, &lens, ray, ball, hit, slope, shade,
                                                 !PLAIN, PULSAR, PULSAR && of.frozen);
#pragma unroll
        for (int slot = FIRST_SLOT; slot < 4 * Quads; slot++) {
            sums.features[slot] = fmaf(weight, factors[slot], sums.features[slot]);
        }
    }

    /* Pixels first, first + step, ... of a small box, counted row by row. */
    __device__ __forceinline__ void visit_pixels(int first, int step) {
        const lk_sphere_scene &scene = args.call.scene;
        const int width = of.box.right - of.box.left + 1;
        const int count = width * (of.box.bottom - of.box.top + 1);
        const auto per_width =
            static_cast<int>(65536.0f * lk_inverse(static_cast<float>(width))) + 2;
        const int corner = (view * scene.height + of.box.top) * scene.width + of.box.left;
        for (int i = first; i < count; i += step) {
            const int row = i * per_width >> 16, column = i - row * width;
            finish<false>(begin(corner + row * scene.width + column,
                                static_cast<float>(of.box.left + column),
                                static_cast<float>(of.box.top + row)));
        }
    }

    /* The whole warp takes its part of a large box's tiles, but not those that the sphere misses or
       where it is hidden. `queue` has room for 32 corners: x, y and the pixel's index. */
    __device__ __forceinline__ void visit_tiles(float4 *queue) {
        const lk_sphere_scene &scene = args.call.scene;
        const int lane = lane_index(), left = of.box.left / LK_TILE_WIDTH,
                  top = of.box.top / LK_TILE_HEIGHT;
        const int width = of.box.right / LK_TILE_WIDTH - left + 1;
        const int count = width * (of.box.bottom / LK_TILE_HEIGHT - top + 1);
        const float horizon = lk_sphere_horizon(&lens, PULSAR, ball);
        const int lane_row = lane / LK_TILE_WIDTH,
                  lane_pixel = lane_row * scene.width + lane % LK_TILE_WIDTH;
        const auto lane_x = static_cast<float>(lane % LK_TILE_WIDTH),
                   lane_y = static_cast<float>(lane_row);
        const auto end_x = static_cast<float>(scene.width),
                   end_y = static_cast<float>(scene.height);
        for (int first = of.part; first < count; first += WARP * of.parts) {
            const int tile = first + lane * of.parts,
                      row = top + static_cast<unsigned>(tile) / width;
            const int column = left + tile - (row - top) * width;
            const int x = column * LK_TILE_WIDTH, y = row * LK_TILE_HEIGHT;
            const float4 corner = {static_cast<float>(x), static_cast<float>(y),
                                   __int_as_float((view * scene.height + y) * scene.width + x)};
            const bool meets =
                tile < count && lk_beam_meets(&lens, lk_beam_of(&lens, corner.x, corner.y), ball);
            const float highest =
                meets ? args.trace.horizons[lk_tile_index(&scene, view, column, row)] : -INFINITY;
            const uint32_t shown = __ballot_sync(ALL_LANES, meets && highest >= horizon);
            if (shown >> lane & 1) {
                queue[__popc(shown & ((1u << lane) - 1))] = corner;
            }
            __syncwarp();
            const float4 *next = queue, *end = queue + __popc(shown);
            const auto begin_at = [&](float4 at) {
                return begin(__float_as_int(at.z) + lane_pixel, at.x + lane_x, at.y + lane_y);
            };
            if (PULSAR || Quads > 1 || ball.flat_squared > 0.0f ||
                __any_sync(ALL_LANES, highest == INFINITY)) {
#pragma unroll 1
                for (; next < end; next++) {
                    if (next->x + lane_x < end_x && next->y + lane_y < end_y) {
                        finish<false>(begin_at(*next));
                    }
                }
            } else {
#pragma unroll 1
                for (; next + 1 < end; next += 2) {
                    const pending even = begin_at(next[0]), odd = begin_at(next[1]);
                    finish<true>(even);
                    finish<true>(odd);
                }
                if (next < end) {
                    finish<true>(begin_at(*next));
                }
            }
            __syncwarp();
        }
    }

    /* Leaves each run of `lanes` lanes with its totals. */
    __device__ __forceinline__ void add_up(int lanes) {
#pragma unroll 1
        for (int bit = 1; bit < lanes; bit *= 2) {
            for_sums(sums, sums,
                     [bit](float &sum, float) { sum += __shfl_xor_sync(ALL_LANES, sum, bit); });
        }
    }
};

} // namespace lk

#endif
