/* Forward and backward passes on the CPU, over a level 0 whose cell is 4. A task owns a run of
   the batch's tiles and one partial. */
#include "core/pool.h"
#include "textures/backward_cpu.h"

typedef struct {
    const lk_gradient_args *args;
    const network *net;
    int tasks;
    float *partials;
} differentiation;

static void backward_interpolation(tile_nodes *node_gradient, float *partial, const float *gradient,
                                   const network *net, const tile_nodes *nodes) {
    memset(node_gradient, 0, sizeof *node_gradient);
    for (int texel = 0; texel < TILE_TEXELS; texel++) {
        const lk_vector *fine = (const lk_vector *)&gradient[texel * LK_WIDTH];
        const lk_vector *coarse = fine + LK_FINE_INPUTS / LK_LANES;
        const int position = cell_position_of(texel);
#pragma GCC unroll 4
        for (int corner = 0; corner < LK_CORNERS; corner++) {
            const int node = fine_node_of(texel, corner);
            float *taps = &partial[LK_TAPS_AT + (position * LK_CORNERS + corner) * LK_FINE_INPUTS];
            for (int v = 0; v < LK_FINE_INPUTS / LK_LANES; v++) {
                ((lk_vector *)taps)[v] += fine[v] * ((const lk_vector *)nodes->fine[node])[v];
                ((lk_vector *)node_gradient->fine[node])[v] +=
                    fine[v] * ((const lk_vector *)net->taps[position][corner])[v];
            }
            for (int v = 0; v < LK_COARSE_INPUTS / LK_LANES; v++) {
                ((lk_vector *)node_gradient->coarse[corner])[v] +=
                    coarse[v] * net->coarse_taps[texel][corner];
            }
        }
    }
}

static void add_nodes(const lk_gradient_args *args, tile_nodes *gradient, int tile_x, int tile_y) {
    const lk_texture *texture = &args->texture;
    const lk_grid *grids = texture->chain.mips[0].grids;
    const bool fixed = args->loss.gains != NULL;
    for (int node = 0; node < TILE_NODES * TILE_NODES; node++) {
        add_node(args->latent_gradient, fixed, fine_node_index(texture, tile_x, tile_y, node),
                 gradient->fine[node], LK_FINE_INPUTS, grids[0].features);
    }
    for (int corner = 0; corner < LK_CORNERS; corner++) {
        add_node(args->latent_gradient, fixed, coarse_node_index(texture, tile_x, tile_y, corner),
                 gradient->coarse[corner], LK_COARSE_INPUTS, grids[1].features);
    }
}

static void differentiate_tile(float *partial, const differentiation *job, int tile_x, int tile_y) {
    const lk_gradient_args *args = job->args;
    const int channels = args->texture.channels;
    const tile_area area = area_of(args->texture.chain.mips, tile_x, tile_y);
    tile_nodes nodes, node_gradient;
    activations tile;

    load_nodes(&nodes, &args->texture, tile_x, tile_y);
    interpolate(tile.inputs[0], job->net, &nodes);
    forward_layers(&tile, job->net);
    LK_ALIGNED float source[TILE_VALUES], counted[TILE_VALUES];
    if (args->loss.gains) {
        output_layer(tile.outputs, tile.inputs[2], job->net);
        read_tile(source, counted, &args->image, area, channels, hiding_channel(args->loss));
        partial[LK_ERRORS_AT] += loss_gradient(tile.outputs, source, counted, TILE_TEXELS, job->net,
                                               channels, args->loss, 1.0f);
        partial[LK_ERRORS_AT + 1] += (float)(area.width * area.height);
    } else {
        read_tile(tile.outputs, counted, &args->image, area, channels, -1);
    }
    backward_layers(&tile, partial, args->texture.weights);
    backward_interpolation(&node_gradient, partial, tile.inputs[0], job->net, &nodes);
    add_nodes(args, &node_gradient, tile_x, tile_y);
}

static void differentiate_tiles(const void *context, int task) {
    const differentiation *job = context;
    const lk_batch batch = job->args->batch;
    const int columns = lk_ceil_div(job->args->texture.chain.mips[0].width, TILE);
    float *partial = &job->partials[task * LK_PARTIAL_FLOATS];
    memset(partial, 0, sizeof(float) * LK_PARTIAL_FLOATS);
    for (int i = batch.count * task / job->tasks; i < batch.count * (task + 1) / job->tasks; i++) {
        const int tile = lk_batch_tile(batch, i);
        differentiate_tile(partial, job, tile % columns, tile / columns);
    }
}

lk_status LK_CPU_BUILD(lk_gradient)(const lk_gradient_args *args, lk_target target) {
    (void)target;
    network net;
    prepare_network(&net, &args->texture, LK_FLOAT32);
    const int tasks = tasks_for(args->batch.count);
    float *partials = lk_append_partials(args->partials, tasks);
    lk_parallel_for(tasks, differentiate_tiles, &(differentiation){args, &net, tasks, partials});
    args->partials->tiled = args->partials->count;
    return LK_OK;
}
