/* Drawing on the GPU, with no atomics and no order by depth.

   A block owns a square of 16 pixels, a warp a tile of 8x4 and a lane one pixel (blender.cuh). The
   block stages the spheres of the cells that reach it in shared memory, some hundreds at a time:

   - Large spheres. A lane tests one against the warp's beam and the depth that still matters
     there. The whole warp then takes each survivor, from one broadcast, in about 50 instructions.
   - Small spheres. A transposed matrix of bits tells each row and column which boxes hold it. Each
     lane runs through the spheres of its own pixel at its own pace, in about 70 instructions each.

   Instructions bound both.
   Contraction is off, so that the backward pass finds the same hits.
   Spills are allowed: they fall in the staging, and cost an H100 less than fewer resident warps. */
#include "spheres/blender.cuh"

namespace {

using namespace lk;

constexpr int SIDE = LK_SQUARE, THREADS = SIDE * SIDE;
constexpr int RUNS = 2 * WARP; /* all but the last, which is empty: the top level has four rows */
constexpr int SMALL_RUNS = 2 * LK_LEVEL_RUNS; /* boxes of up to 9 pixels */
static_assert(LK_MAX_LEVELS * LK_LEVEL_RUNS - 1 == RUNS);

template <int Channels, bool Extras> struct staging {
    static constexpr int QUADS = blender<Channels, Extras>::QUADS;
    static constexpr int SMALL = Channels > 3 ? 384
                                 : Extras     ? 512
                                              : 768,
                         LARGE = Channels > 3 ? 256 : 512;

    uint32_t square, run_begins[RUNS], before_run[RUNS + 1];
    union {
        struct {
            float4 shapes[SMALL]; /* aim and size */
            float4 quads[QUADS][SMALL];
            float opacities[SMALL];
            /* For each column and then row, a word for each 32 spheres. Padded across the banks. */
            uint4 holders[2 * SIDE][SMALL / WARP / 4 | 1];
        } small;
        struct {
            float4 shapes[LARGE];  /* aim and reach_squared */
            float4 details[LARGE]; /* size_squared, inverse_size, flat_squared and opacity */
            float4 quads[QUADS][LARGE];
            float2 bounds[LARGE]; /* size and nearest depth */
        } large;
    };
    int spheres[Extras ? SMALL : 1];
};

/* The largest in the warp, of floats of either sign. */
__device__ __forceinline__ float warp_max(float value) {
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    return __int_as_float(flip(__reduce_max_sync(ALL_LANES, flip(__float_as_int(value)))));
}

/* Bit i of lane j becomes bit j of lane i. */
__device__ __forceinline__ uint32_t transpose_bits(uint32_t bits) {
    uint32_t low = 0xffff;
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2, low ^= low << step) {
        const bool upper = lane_index() & step;
        const uint32_t other = __shfl_xor_sync(ALL_LANES, bits, step), kept = upper ? ~low : low;
        bits = (bits & kept) | (__funnelshift_l(other, other, upper ? WARP - step : step) & ~kept);
    }
    return bits;
}

/* Of the square's columns or rows from `first`, those in a record's box. */
__device__ __forceinline__ uint32_t held_lines(uint32_t box, int first) {
    const uint32_t lines = (2u << (box >> 16 & 0xff)) - 1;
    return lines << ((box - first + 8) & 0xff) >> 8 & 0xffff;
}

/* A thread's part in staging the square's spheres, and in finding those of its pixel. */
template <int Channels, bool Extras> struct painter {
    using stage = staging<Channels, Extras>;
    const lk_draw_args &args;
    stage &shared;
    int view, first_channel, x, y;
    blender<Channels, Extras> pixel;

    /* Candidates first, first + step, ... of some runs. They are spread over the square, so that
       every warp has work in every turn. */
    struct turn {
        uint32_t first, step;
        int count;
    };

    /* Bisects the runs, which are at most 16 or else more than 32. */
    template <int FirstRun, int Runs>
    __device__ __forceinline__ uint32_t place_of(uint32_t number) const {
        const uint32_t *before = &shared.before_run[FirstRun];
        if constexpr (Runs > WARP) {
            before += before[Runs - WARP] <= number ? Runs - WARP : 0;
        }
#pragma unroll
        for (int step = Runs > WARP ? 16 : 8; step > 0; step /= 2) {
            before += before[step] <= number ? step : 0;
        }
        return shared.run_begins[before - shared.before_run] + (number - *before);
    }

    /* This thread's candidates. All loads start before any is waited for. */
    template <int Slots> struct fetched {
        static constexpr int COUNT = (Slots + THREADS - 1) / THREADS;
        int spheres[COUNT] = {};
        lk_record records[COUNT];
    };

    template <int FirstRun, int Runs, int Slots>
    __device__ __forceinline__ fetched<Slots> fetch(turn now) const {
        fetched<Slots> mine;
#pragma unroll
        for (int i = 0; i < mine.COUNT; i++) {
            if (const int slot = i * THREADS + static_cast<int>(threadIdx.x); slot < now.count) {
                const uint32_t number = now.first + slot * now.step;
                mine.spheres[i] = args.trace.spheres[place_of<FirstRun, Runs>(number)];
            }
        }
#pragma unroll
        for (int i = 0; i < mine.COUNT; i++) {
            if (i * THREADS + static_cast<int>(threadIdx.x) < now.count) {
                mine.records[i] = args.bins.records[view * args.call.scene.count + mine.spheres[i]];
            }
        }
        return mine;
    }

    /* Stages all of a sphere but its shape, which it returns. */
    template <int Slots>
    __device__ __forceinline__ lk_ball stage_features(int sphere, const lk_record &record, int slot,
                                                      float4 (&quads)[stage::QUADS][Slots]) {
        const lk_sphere_scene &scene = args.call.scene;
        const lk_ball ball =
            lk_ball_at(&pixel.lens, record.placed, lk_opacity_of(&scene, view, sphere));
        float values[4 * stage::QUADS] = {ball.distance};
#pragma unroll
        for (int c = 0; c < Channels; c++) {
            values[c + 1] = Channels > 3 ? feature_of(scene, view, sphere, first_channel + c)
                                         : record.features[c % 3];
        }
#pragma unroll
        for (int quad = 0; quad < stage::QUADS; quad++) {
            const float *four = values + 4 * quad;
            quads[quad][slot] = {four[0], four[1], four[2], four[3]};
        }
        if constexpr (Extras) {
            shared.spheres[slot] = sphere;
        }
        return ball;
    }

    __device__ __forceinline__ lk_ball large_ball(int slot, float distance) const {
        const float4 shape = shared.large.shapes[slot], details = shared.large.details[slot];
        return {{shape.x, shape.y, shape.z},
                shared.large.bounds[slot].x,
                distance,
                details.w,
                details.y,
                details.x,
                shape.w,
                details.z,
                0.0f};
    }

    __device__ __forceinline__ void stage_large(turn now) {
        auto &large = shared.large;
        const auto mine = fetch<SMALL_RUNS, RUNS - SMALL_RUNS, stage::LARGE>(now);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < mine.COUNT; i++) {
            const int slot = i * THREADS + static_cast<int>(threadIdx.x);
            if (slot >= now.count) {
                break;
            }
            const lk_ball ball =
                stage_features(mine.spheres[i], mine.records[i], slot, large.quads);
            large.shapes[slot] = {ball.aim.x, ball.aim.y, ball.aim.z, ball.reach_squared};
            large.details[slot] = {ball.size_squared, ball.inverse_size, ball.flat_squared,
                                   ball.opacity};
            large.bounds[slot] = {ball.size, lk_nearest_depth(&pixel.lens, ball)};
        }
    }

    /* Whether a sphere may matter to some pixel of the warp. */
    __device__ __forceinline__ bool may_show(float opacity, float nearest) const {
        const float negligible =
            -warp_max(-lk_negligible_score(&args.call.scene, &pixel.lens, pixel.blend()));
        const bool tracked =
            Extras && __float_as_int(nearest) <= __reduce_max_sync(ALL_LANES, pixel.deepest());
        return tracked || lk_score(&pixel.lens, opacity, nearest) >= negligible;
    }

    __device__ __forceinline__ void blend_large(int count, bool counts) {
        const auto &large = shared.large;
        const lk_beam beam = lk_beam_of(&pixel.lens, static_cast<float>(x - x % LK_TILE_WIDTH),
                                        static_cast<float>(y - y % LK_TILE_HEIGHT));
        const lk_sphere_scene &scene = args.call.scene;
        /* In a soft scene, no depth is enough to hide a sphere. */
        const bool hides = !counts && (scene.allowed_difference > 0.0f ||
                                       (scene.far - scene.near) * pixel.lens.falloff.rate > 40.0f);
        for (int first = 0; first < count; first += WARP) {
            const int mine = lk_min(first + lane_index(), count - 1);
            const lk_ball tried = large_ball(mine, 0.0f);
            bool matters = (first + lane_index() < count) & lk_beam_meets(&pixel.lens, beam, tried);
            if (hides) {
                matters &= may_show(tried.opacity, large.bounds[mine].y);
            }
            uint32_t left = __ballot_sync(ALL_LANES, matters);
            while (left != 0) {
                const int slot = first + take_bit(left);
                const float4 quad = large.quads[0][slot];
                const lk_ball ball = large_ball(slot, quad.x);
                if (lk_hit_of(&pixel.lens, pixel.ray, ball).found) {
                    pixel.add(ball, quad, &large.quads[0][slot], stage::LARGE,
                              &shared.spheres[Extras ? slot : 0], counts);
                }
            }
        }
    }

    /* Whole groups of four words of holders are written. */
    __device__ __forceinline__ void stage_small(turn now) {
        auto &small = shared.small;
        uint32_t *holders = &small.holders[lane_index()][0].x;
        const auto mine = fetch<0, SMALL_RUNS, stage::SMALL>(now);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < mine.COUNT; i++) {
            const int slot = i * THREADS + static_cast<int>(threadIdx.x);
            if ((slot & -4 * WARP) >= now.count) {
                break;
            }
            uint32_t lines = 0;
            if (slot < now.count) {
                const uint32_t box = mine.records[i].box;
                const lk_ball ball =
                    stage_features(mine.spheres[i], mine.records[i], slot, small.quads);
                small.shapes[slot] = {ball.aim.x, ball.aim.y, ball.aim.z, ball.size};
                small.opacities[slot] = ball.opacity;
                lines = held_lines(box, x - x % SIDE) | held_lines(box >> 8, y - y % SIDE) << SIDE;
            }
            holders[slot / WARP] = transpose_bits(lines);
        }
    }

    __device__ __forceinline__ void blend_small(int count, bool counts) {
        const auto &small = shared.small;
        const uint4 *column = small.holders[x % SIDE], *row = small.holders[SIDE + y % SIDE];
        uint32_t words = 0, left = 0;
        for (int group = 0; group * 4 * WARP < count; group++) {
            const uint4 a = column[group], b = row[group];
            words |= ((a.x & b.x ? 1u : 0u) | (a.y & b.y ? 2u : 0u) | (a.z & b.z ? 4u : 0u) |
                      (a.w & b.w ? 8u : 0u))
                     << 4 * group;
        }
        const bool opaque = !args.call.scene.opacity.data;
        for (int word = 0; (words | left) != 0;) {
            if (left == 0) {
                word = take_bit(words);
                left = (&column->x)[word] & (&row->x)[word];
            }
            const int slot = word * WARP + take_bit(left);
            const float4 shape = small.shapes[slot], quad = small.quads[0][slot];
            const lk_ball ball = lk_ball_from(&pixel.lens, {shape.x, shape.y, shape.z}, shape.w,
                                              quad.x, opaque ? 1.0f : small.opacities[slot]);
            if (lk_hit_of(&pixel.lens, pixel.ray, ball).found) {
                pixel.add(ball, quad, &small.quads[0][slot], stage::SMALL,
                          &shared.spheres[Extras ? slot : 0], counts);
            }
        }
    }

    /* Large spheres go first, as they hide the most. */
    __device__ __forceinline__ void blend_all(bool counts) {
        const uint32_t smalls = shared.before_run[SMALL_RUNS], all = shared.before_run[RUNS];
        const auto take_turns = [](uint32_t first, uint32_t count, uint32_t slots, auto take) {
            const uint32_t turns = (count + slots - 1) / slots;
            for (uint32_t i = 0; i < turns; i++) {
                take(turn{first + i, turns,
                          static_cast<int>(turns == 1 ? count : (count - i + turns - 1) / turns)});
            }
        };
        take_turns(smalls, all - smalls, stage::LARGE, [&](turn now) {
            stage_large(now);
            __syncthreads();
            blend_large(now.count, counts);
        });
        take_turns(0, smalls, stage::SMALL, [&](turn now) {
            stage_small(now);
            __syncthreads();
            blend_small(now.count, counts);
        });
    }

    /* Blends once for each trial of the limit on hits and for each LIST hits to track. */
    __device__ __forceinline__ void blend_with_extras(bool inside) {
        const lk_sphere_scene &scene = args.call.scene;
        const int track = first_channel == 0 ? scene.track : 0;
        lk_limit_search search = lk_start_search(&scene);
        bool searching = scene.max_hits > 0, more = true;
        pixel.least_rank = 0;
        int listed = 0;
        do {
            const int wanted = lk_min(track - listed, LIST);
            if (more) {
                pixel.limit = search.trial;
                pixel.reset(wanted);
                blend_all(scene.max_hits > 0 || lk_counts_hits(&args.call));
            }
            if (searching) { /* a trial that settles every lane is also the first true pass */
                lk_narrow_search(&search, pixel.hits, scene.max_hits);
                searching = __syncthreads_or(!search.settled);
                if (searching) {
                    continue;
                }
            }
            for (int i = LIST - wanted; args.call.ids && inside && i < LIST; i++) {
                uint64_t rank = LK_NO_RANK;
#pragma unroll
                for (int at = 0; at < LIST; at++) {
                    rank = more && at == i ? pixel.list[at] : rank;
                }
                lk_write_tracked(&args, &pixel.lens, view, x, y, pixel.blend(),
                                 listed + i - (LIST - wanted), rank);
            }
            listed += wanted;
            pixel.least_rank = pixel.list[LIST - 1] + (pixel.list[LIST - 1] != LK_NO_RANK);
            more = listed < track && __syncthreads_or(pixel.least_rank != LK_NO_RANK);
        } while (searching || listed < track);
    }
};

/* One warp takes the block's square from the queues, and finds the runs of cells that reach it. */
template <int Channels, bool Extras>
__device__ __forceinline__ void find_runs(const lk_draw_args &args,
                                          staging<Channels, Extras> &shared) {
    static_assert(LK_QUEUES == WARP);
    const uint32_t length = args.bins.queue_lengths[lane_index()], end = running_count(length);
    const int queue = __popc(__ballot_sync(ALL_LANES, end <= blockIdx.x));
    const uint32_t packed =
        args.bins
            .queues[queue * gridDim.x + blockIdx.x - __shfl_sync(ALL_LANES, end - length, queue)];
    const int view = static_cast<int>(packed >> 20);
    const lk_box square = lk_square_at(packed & 0x3ff, packed >> 10 & 0x3ff);
    const int run = 2 * lane_index();
    const lk_run even = lk_tile_run(&args.call.scene, &args.trace, view, square, run);
    const lk_run odd = lk_tile_run(&args.call.scene, &args.trace, view, square, run + 1);
    const uint32_t through = running_count(even.end - even.begin + odd.end - odd.begin);
    shared.run_begins[run] = even.begin;
    shared.run_begins[run + 1] = odd.begin;
    shared.before_run[run + 1] = through - (odd.end - odd.begin);
    shared.before_run[run + 2] = through;
    if (run == 0) {
        shared.before_run[0] = 0;
        shared.square = packed;
    }
}

/* blockIdx.x counts the queued squares, and blockIdx.y the chunks of channels. */
template <int Channels, bool Orthographic, bool Extras>
__global__ __launch_bounds__(THREADS, Channels > 3 ? 2 : 4) void draw_kernel(
    const __grid_constant__ lk_draw_args args) {
    __shared__ staging<Channels, Extras> shared;
    const lk_sphere_scene &scene = args.call.scene;
    const int warp = warp_index(), lane = lane_index();
    if (warp == 0) {
        find_runs(args, shared);
    }
    __syncthreads();
    const int view = static_cast<int>(shared.square >> 20);
    const int left = (shared.square & 0x3ff) * SIDE, top = (shared.square >> 10 & 0x3ff) * SIDE;
    /* A quarter of a warp, which shares a wide load, has a patch of 4x2 pixels. */
    const int x = left + warp % 2 * LK_TILE_WIDTH + (lane & 3) + (lane >> 1 & 4);
    const int y = top + warp / 2 * LK_TILE_HEIGHT + (lane >> 2 & 1) + (lane >> 3 & 2);
    __builtin_assume(x >= 0 && y >= 0);
    const bool inside = x < scene.width && y < scene.height;
    const lk_lens lens = lens_of<Orthographic>(args.trace, view);
    painter<Channels, Extras> mine = {
        args,
        shared,
        view,
        Channels > 3 ? static_cast<int>(blockIdx.y) * Channels : 0,
        x,
        y,
        {lens, lk_ray_of(&lens, static_cast<float>(x), static_cast<float>(y))}};
    if constexpr (Extras) {
        mine.blend_with_extras(inside);
    } else {
        mine.pixel.reset(0);
        mine.blend_all(false);
    }

    mine.pixel.move_anchor(mine.pixel.top);
    const lk_pixel pixel = {mine.pixel.blend(), mine.pixel.hits, mine.pixel.largest_key,
                            mine.pixel.limit, mine.pixel.list[LIST - 1]};
    const bool pulsar = Extras && scene.pulsar_gradient,
               regular = inside && pixel.blend.total >= LK_SPHERE_EPSILON;
    const float horizon = warp_max(
        regular ? lk_pixel_horizon(&lens, pulsar, mine.pixel.top, pixel.last_tracked) : INFINITY);
    if (!inside) {
        return;
    }
    const lk_output output = lk_output_at(&args.call, view, x, y, pixel.blend);
#pragma unroll
    for (int c = 0; c < Channels; c++) {
        if (mine.first_channel + c < scene.channels) {
            lk_write_channel(&scene, output, mine.first_channel + c, pixel.blend,
                             mine.pixel.sums[c]);
        }
    }
    if (mine.first_channel == 0) {
        lk_write_pixel(&args, &lens, view, x, y, pixel);
        if (lane == 0) {
            args.trace
                .horizons[lk_tile_index(&scene, view, x / LK_TILE_WIDTH, y / LK_TILE_HEIGHT)] =
                horizon;
        }
    }
}

template <int Channels> lk_status draw(const lk_draw_args &args, lk_target target) {
    const lk_sphere_scene &scene = args.call.scene;
    const bool extras = scene.track > 0 || scene.max_hits > 0 || lk_counts_hits(&args.call);
    void (*const kernels[2][2])(lk_draw_args) = {
        {draw_kernel<Channels, false, false>, draw_kernel<Channels, false, true>},
        {draw_kernel<Channels, true, false>, draw_kernel<Channels, true, true>}};
    return launch(kernels[scene.orthographic][extras],
                  {lk_square_count(&scene), THREADS, 0, lk_ceil_div(scene.channels, Channels)},
                  target, args);
}

} // namespace

lk_status lk_draw_spheres_cuda(const lk_draw_args *args, lk_target target) {
    const int channels = args->call.scene.channels;
    return channels <= 3 ? draw<3>(*args, target) : draw<16>(*args, target);
}
