/* Fused forward and backward passes on the GPU, over a level 0 whose cell is 4.

   A group of four warps takes one 8x8 tile at a time, and each warp one fine cell of it. Around the
   network, lane n owns inputs 2n and 2n + 1 of all 16 texels, so interpolation and its gradients
   need no exchange between lanes. Inside the network the warp works on fragments.

   Registers hold the gradients of all weights (float32) and taps (float16) for the whole launch;
   a block adds them up at the end and writes one partial. Shared memory holds the weights, the taps
   and one tile's activations and gradients for each group. Latency bounds the kernel.
   Device memory sees each tile's source and nodes once, and an atomic addition per node pair.

   Spills are allowed: those sums take 150 of a thread's 255 registers, and the few words that spill
   are read once a tile. */
#include "textures/backward.cuh"
#include "textures/loss.cuh"

namespace {

using namespace lk;
using namespace lk::textures;

constexpr int COARSE_PAIRS = LK_COARSE_INPUTS / 2;

struct shared_memory {
    network net;
    /* [turn][lane]: the four corners' taps. Coarse lanes have a column for each warp of a group. */
    uint4 taps[LK_CELL_TEXELS][FINE_PAIRS + GROUP_WARPS * COARSE_PAIRS];
    float gains[OUTPUTS];
    sums_by_warp warp_sums;
    tile_memory tiles[1]; /* one for each group */
};

/* Lanes visit a cell's texels in different orders, so that each turn touches all 32 banks. */
__device__ __forceinline__ int position_at(int turn, int lane) {
    return turn ^ lane >> 2;
}

/* This lane's pair of inputs in the warp's rows of a matrix, turn by turn. */
template <int Columns> class lane_column {
  public:
    __device__ lane_column(matrix<GROUP_ROWS, Columns> &rows, int warp)
        : bytes(reinterpret_cast<char *>(rows.blocks[2 * warp])),
          first{threadIdx.x % WARP / 4 * BLOCK_BYTES + threadIdx.x % WARP * 4} {
        pin(first); /* or eight addresses would be kept in registers from tile to tile */
    }

    __device__ uint32_t &operator[](int turn) const {
        const uint32_t offset =
            (first[0] ^ turn % 8 * 16) + turn / 8 * matrix<GROUP_ROWS, Columns>::ROW_BYTES;
        return *reinterpret_cast<uint32_t *>(bytes + offset);
    }

  private:
    char *bytes;
    uint32_t first[1];
};

__device__ __forceinline__ void load_taps(shared_memory &shared, const float *taps) {
    const int thread = static_cast<int>(threadIdx.x), lane = lane_index();
#pragma unroll
    for (int first = 0; first < LK_CELL_TEXELS; first += THREADS / WARP) {
        const int turn = first + thread / WARP;
        uint32_t corners[LK_CORNERS];
        if (lane < FINE_PAIRS) {
#pragma unroll
            for (int c = 0; c < LK_CORNERS; c++) {
                const float *pair =
                    &taps[(position_at(turn, lane) * LK_CORNERS + c) * LK_FINE_INPUTS + 2 * lane];
                corners[c] = lk_pack_halves(pair[0], pair[1]);
            }
            shared.taps[turn][lane] = make_uint4(corners[0], corners[1], corners[2], corners[3]);
        }
        const int warp = lane / COARSE_PAIRS;
        const int position = position_at(turn, FINE_PAIRS + lane % COARSE_PAIRS);
#pragma unroll
        for (int c = 0; c < LK_CORNERS; c++) {
            const float tap = lk_coarse_tap(warp % 2 * LK_FINE_CELL + position % LK_FINE_CELL,
                                            warp / 2 * LK_FINE_CELL + position / LK_FINE_CELL, c);
            corners[c] = lk_pack_halves(tap, tap);
        }
        shared.taps[turn][FINE_PAIRS + lane] =
            make_uint4(corners[0], corners[1], corners[2], corners[3]);
    }
}

__device__ __forceinline__ void prepare(shared_memory &shared, tile_memory &tile,
                                        const lk_gradient_args &args) {
    const int thread = static_cast<int>(threadIdx.x);
    /* One request for every line, so that the loops below do not each wait for theirs. */
    for (int line = thread; line < LK_CELL_TEXELS * LK_CORNERS * LK_FINE_INPUTS / 32;
         line += THREADS) {
        prefetch(&args.texture.taps[32 * line]);
    }
    prefetch(&args.texture.biases[thread % LK_NEURONS]);
    load_weights<LK_FLOAT32, THREADS>(shared.net, args.texture);
    load_taps(shared, args.texture.taps);
    prepare_backward(shared.net, shared.gains, tile, args.texture, args.loss);
}

struct sums : network_sums {
    half2 taps[LK_CELL_TEXELS][LK_CORNERS]; /* [turn][corner] */
};

/* A warp's fine cell. */
struct cell {
    int x, y;

    __device__ cell(const lk_texture &texture, int tile, int warp) {
        const unsigned columns = lk_ceil_div(texture.chain.mips[0].width, LK_COARSE_CELL);
        x = static_cast<int>(2 * (tile % columns)) + warp % 2;
        y = static_cast<int>(2 * (tile / columns)) + warp / 2;
    }

    __device__ int corner_index(const lane_grid &mine, int corner) const {
        return mine.index(mine.cell(x) + corner % 2, mine.cell(y) + corner / 2);
    }
};

__device__ __forceinline__ void load_corners(float2 (&corners)[LK_CORNERS],
                                             const lk_texture &texture, const lane_grid &mine,
                                             cell at) {
#pragma unroll
    for (int c = 0; c < LK_CORNERS; c++) {
        corners[c] = latent_pair(texture, at.corner_index(mine, c));
    }
}

__device__ __forceinline__ void round_corners(half2 (&rounded)[LK_CORNERS],
                                              const float2 (&corners)[LK_CORNERS]) {
#pragma unroll
    for (int c = 0; c < LK_CORNERS; c++) {
        rounded[c] = __float22half2_rn(corners[c]);
    }
}

/* From tile.inputs[0] to everything else in `tile`. */
template <bool Training>
__device__ __forceinline__ void
differentiate_network(tile_memory &tile, network_sums &total, const shared_memory &shared,
                      const lk_gradient_args &args, const lane_samples &samples, int warp) {
    hidden_fragment rows, slopes[2];
    load_rows(rows, tile.inputs[0], warp);
    forward_layers(rows, slopes, tile, shared.net, warp);
    output_fragment gradient;
    if constexpr (Training) {
        output_fragment outputs;
        multiply<false>(outputs, rows, shared.net.output);
        samples.convert(gradient, args.image.dtype);
        total.squared_error +=
            loss_gradient(gradient, outputs, samples.inside, shared.net, shared.gains, args.loss);
        total.texels += int{samples.inside[0]} + int{samples.inside[1]};
    } else {
        samples.convert(gradient, args.image.dtype);
    }
    backward_layers(rows, gradient, slopes, tile, total, shared.net, warp);
    store_rows(tile.input_gradient, warp, rows);
}

/* Adds up the sums of a block's threads, and writes them in the order of the parameter vector. */
__device__ __forceinline__ void write_partial(float *partial, sums &total, shared_memory &shared,
                                              int group, int warp) {
    const int thread = static_cast<int>(threadIdx.x), lane = lane_index();
    auto *tap_sums = reinterpret_cast<uint4(*)[LK_CELL_TEXELS][FINE_PAIRS]>(&shared.tiles[0]);
    static_assert(WARPS * sizeof *tap_sums <= sizeof(tile_memory));

    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < LK_CELL_TEXELS; turn++) {
        const half2 *taps = total.taps[turn];
        if (lane < FINE_PAIRS) {
            tap_sums[thread / WARP][position_at(turn, lane)][lane] =
                make_uint4(as_bits(taps[0]), as_bits(taps[1]), as_bits(taps[2]), as_bits(taps[3]));
        }
    }
    write_network_sums(partial, total, shared.tiles, shared.warp_sums, group, warp);
    for (int i = THREADS - 1 - thread; i < LK_CELL_TEXELS * FINE_PAIRS; i += THREADS) {
        const int position = i / FINE_PAIRS, pair = i % FINE_PAIRS;
        float2 corners[LK_CORNERS] = {};
        for (int w = 0; w < WARPS; w++) {
            const uint4 bits = tap_sums[w][position][pair];
            const uint32_t terms[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
            for (int c = 0; c < LK_CORNERS; c++) {
                corners[c].x += __low2float(as_half2(terms[c]));
                corners[c].y += __high2float(as_half2(terms[c]));
            }
        }
#pragma unroll
        for (int c = 0; c < LK_CORNERS; c++) {
            *reinterpret_cast<float2 *>(
                &partial[LK_TAPS_AT + (position * LK_CORNERS + c) * LK_FINE_INPUTS + 2 * pair]) =
                corners[c];
        }
    }
}

template <bool Training>
__global__ __launch_bounds__(THREADS, 1) void gradient_kernel(
    const __grid_constant__ with_partials<lk_gradient_args> args) {
    auto &shared = dynamic_shared<shared_memory>();
    const int group = warp_index() / GROUP_WARPS, warp = warp_index() % GROUP_WARPS;
    const int lane = lane_index();
    tile_memory &tile = *(shared.tiles + group);
    const lane_grid mine(args.texture);
    const int tap_column = mine.is_fine ? lane : lane + warp * COARSE_PAIRS;

    const int groups = static_cast<int>(gridDim.x) * GROUPS;
    const int first = group * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x);
    const int stride = static_cast<int>(int64_t{groups} * args.batch.stride % args.batch.total);
    int tile_number = lk_batch_tile(args.batch, first);
    cell next(args.texture, tile_number, warp);
    float2 next_corners[LK_CORNERS];
    load_corners(next_corners, args.texture, mine, next);
    prepare(shared, tile, args);

    sums total = {};
    half2 corners[LK_CORNERS];
    round_corners(corners, next_corners);
    for (int i = first; has_work(i, group, args.batch.count); i += groups) {
        const cell here = next;
        const int source_row = i < args.batch.count ? here.y : LK_TEXTURE_MAX_SIZE;
        const lane_samples samples(args.image, args.texture.chain.mips[0], args.texture.channels,
                                   here.x, source_row);
        tile_number += stride - (tile_number + stride >= args.batch.total ? args.batch.total : 0);
        next = cell(args.texture, tile_number, warp);
#pragma unroll
        for (int c = 0; c < LK_CORNERS; c++) {
            prefetch(static_cast<const float *>(args.texture.latents) + next.corner_index(mine, c));
        }
        sync_group(group); /* every warp is done with the last tile's memory */
        const lane_column inputs(tile.inputs[0], warp);
#pragma unroll
        for (int turn = 0; turn < LK_CELL_TEXELS; turn++) {
            const uint4 taps = shared.taps[turn][tap_column];
            half2 input = __hmul2(as_half2(taps.x), corners[0]);
            input = __hfma2(as_half2(taps.y), corners[1], input);
            input = __hfma2(as_half2(taps.z), corners[2], input);
            input = __hfma2(as_half2(taps.w), corners[3], input);
            inputs[turn] = as_bits(input);
        }
        __syncwarp();

        differentiate_network<Training>(tile, total, shared, args, samples, warp);

        publish_stores();
        load_corners(next_corners, args.texture, mine, next);
        sync_group(group);
        start_weight_gradients(total, tile, warp);

        const lane_column input_gradient(tile.input_gradient, warp);
        half2 corner_gradients[LK_CORNERS] = {};
#pragma unroll
        for (int turn = 0; turn < LK_CELL_TEXELS; turn++) {
            const half2 gradient = as_half2(input_gradient[turn]);
            const uint4 bits = shared.taps[turn][tap_column];
            const uint32_t taps[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
            for (int c = 0; c < LK_CORNERS; c++) {
                corner_gradients[c] = __hfma2(gradient, as_half2(taps[c]), corner_gradients[c]);
                total.taps[turn][c] = __hfma2(gradient, corners[c], total.taps[turn][c]);
            }
        }
#pragma unroll
        for (int c = 0; c < LK_CORNERS; c++) {
            add_to_latents<Training>(args.latent_gradient, here.corner_index(mine, c),
                                     corner_gradients[c]);
        }
        finish_products(total.hidden[0], total.hidden[1], total.output);
        round_corners(corners, next_corners);
    }
    write_partial(args.first_partial + blockIdx.x * LK_PARTIAL_FLOATS, total, shared, group, warp);
}

size_t shared_bytes(int threads) {
    return sizeof(shared_memory) + (threads / GROUP - 1) * sizeof(tile_memory);
}

template <bool Training> lk_status differentiate(const lk_gradient_args &args, lk_target target) {
    launch_shape shape{};
    LK_TRY(resident_shape<gradient_kernel<Training>>(target.device, shared_bytes, &shape));
    LK_TRY(launch_over_tiles(gradient_kernel<Training>, shape, args.batch.count, target, args));
    args.partials->tiled = args.partials->count;
    return LK_OK;
}

} // namespace

lk_status lk_gradient_cuda(const lk_gradient_args *args, lk_target target) {
    return args->loss.gains ? differentiate<true>(*args, target)
                            : differentiate<false>(*args, target);
}
