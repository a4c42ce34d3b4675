/* Drawing on the CPU. A task owns a row of tiles. Each sphere that touches a tile is tested against
   all of its pixels at once, in loops that the compiler vectorises. */
#include "core/pool.h"
#include "spheres/stages.h"

enum { PIXELS = LK_TILE_PIXELS, CHUNK = 32 }; /* channels blended in one pass */

typedef struct {
    const lk_draw_args *args;
    int view, first_channel, channels;
    lk_box box;
    lk_lens lens;
    float a[PIXELS], b[PIXELS], scale[PIXELS];
    float top[PIXELS], total[PIXELS], background[PIXELS], depth[PIXELS], largest_key[PIXELS];
    int hits[PIXELS];
    uint64_t limit[PIXELS];
    float sums[CHUNK][PIXELS];
    uint64_t tracked[LK_SPHERES_MAX_TRACK * PIXELS];
} tile;

LK_INLINE lk_blend blend_at(const tile *t, int i) {
    return (lk_blend){t->top[i], t->total[i], t->background[i], t->depth[i]};
}

LK_INLINE void set_blend(tile *t, int i, lk_blend blend) {
    t->top[i] = blend.top;
    t->total[i] = blend.total;
    t->background[i] = blend.background;
    t->depth[i] = blend.depth;
}

/* Keeps the `count` least ranks in order, PIXELS apart. The list starts as LK_NO_RANK. */
LK_INLINE void track(uint64_t *list, int count, uint64_t rank) {
    int slot = count - 1;
    for (; slot > 0 && list[(slot - 1) * PIXELS] > rank; slot--) {
        list[slot * PIXELS] = list[(slot - 1) * PIXELS];
    }
    list[slot * PIXELS] = rank;
}

LK_INLINE void blend_sphere(tile *restrict t, lk_ball ball, int sphere, bool orthographic) {
    const lk_sphere_scene *scene = &t->args->call.scene;
    const float key = lk_key_of(&t->lens, ball);
    lk_lens lens = t->lens;
    lens.orthographic = orthographic;
    int allowed[PIXELS], found[PIXELS];
    float keep[PIXELS], weight[PIXELS], depth[PIXELS];
    for (int i = 0; i < PIXELS; i++) {
        allowed[i] = lk_rank(key, sphere) <= t->limit[i];
    }
#pragma GCC unroll 1
    for (int i = 0; i < PIXELS; i++) {
        const lk_ray ray = {t->a[i], t->b[i], t->scale[i]};
        lk_hit hit = lk_hit_of(&lens, ray, ball);
        hit.found &= allowed[i] != 0;
        lk_blend blend = blend_at(t, i);
        const lk_share share = lk_blend_hit(&blend, &lens, ball, hit);
        set_blend(t, i, blend);
        keep[i] = share.keep;
        weight[i] = share.weight;
        depth[i] = hit.depth;
        found[i] = hit.found;
        t->hits[i] += hit.found;
        t->largest_key[i] = lk_larger(t->largest_key[i], hit.found ? key : -1.0f);
    }
    const float *features = lk_sphere_at(scene->features, t->view, sphere);
    for (int c = 0; c < t->channels; c++) {
        const float feature = features[(t->first_channel + c) * scene->features.channel];
#pragma GCC unroll 1
        for (int i = 0; i < PIXELS; i++) {
            /* A feature that is not finite must spoil only the pixels that it covers. */
            t->sums[c][i] = lk_fma(t->sums[c][i], keep[i], found[i] ? weight[i] * feature : 0.0f);
        }
    }
    if (scene->track > 0) {
        const uint64_t *last = &t->tracked[(scene->track - 1) * PIXELS];
        uint32_t nearer = 0;
        for (int i = 0; i < PIXELS; i++) {
            nearer |= (uint32_t)(found[i] & (lk_rank(depth[i], sphere) < last[i])) << i;
        }
        for (; nearer; nearer &= nearer - 1) {
            const int i = __builtin_ctz(nearer);
            track(&t->tracked[i], scene->track, lk_rank(depth[i], sphere));
        }
    }
}

static void blend_tile(tile *t) {
    const lk_sphere_scene *scene = &t->args->call.scene;
    const lk_trace *trace = &t->args->trace;
    for (int i = 0; i < PIXELS; i++) {
        set_blend(t, i, lk_empty_blend(&t->lens));
        t->hits[i] = 0;
        t->largest_key[i] = -1.0f;
    }
    memset(t->sums, 0, sizeof t->sums[0] * t->channels);
    memset(t->tracked, 0xff, sizeof(uint64_t) * PIXELS * scene->track);
    for (int number = 0; number < LK_LEVEL_RUNS * trace->levels; number++) {
        const lk_run run = lk_tile_run(scene, trace, t->view, t->box, number);
        for (uint32_t place = run.begin; place < run.end; place++) {
            if (!lk_boxes_meet(t->args->bins.boxes[place], t->box)) {
                continue;
            }
            const int sphere = trace->spheres[place];
            const lk_ball ball = lk_ball_at(&t->lens, t->args->bins.records[place].placed,
                                            lk_opacity_of(scene, t->view, sphere));
            if (scene->orthographic) {
                blend_sphere(t, ball, sphere, true);
            } else {
                blend_sphere(t, ball, sphere, false);
            }
        }
    }
}

static void find_limits(tile *t) {
    const lk_sphere_scene *scene = &t->args->call.scene;
    lk_limit_search searches[PIXELS];
    for (int i = 0; i < PIXELS; i++) {
        searches[i] = lk_start_search(scene);
        t->limit[i] = searches[i].trial;
    }
    t->channels = 0;
    for (bool settled = scene->max_hits == 0; !settled;) {
        blend_tile(t);
        settled = true;
        for (int i = 0; i < PIXELS; i++) {
            lk_narrow_search(&searches[i], t->hits[i], scene->max_hits);
            t->limit[i] = searches[i].trial;
            settled &= searches[i].settled;
        }
    }
}

static void write_pixel(const tile *t, int i, int x, int y) {
    const int tracked = t->args->call.scene.track;
    const uint64_t last = tracked > 0 ? t->tracked[(tracked - 1) * PIXELS + i] : LK_NO_RANK;
    lk_write_pixel(t->args, &t->lens, t->view, x, y,
                   (lk_pixel){blend_at(t, i), t->hits[i], t->largest_key[i], t->limit[i], last});
    for (int slot = 0; t->args->call.ids && slot < tracked; slot++) {
        lk_write_tracked(t->args, &t->lens, t->view, x, y, blend_at(t, i), slot,
                         t->tracked[slot * PIXELS + i]);
    }
}

static void draw_tile(tile *t) {
    const lk_sphere_scene *scene = &t->args->call.scene;
    for (int i = 0; i < PIXELS; i++) {
        const int x = t->box.left + i % LK_TILE_WIDTH, y = t->box.top + i / LK_TILE_WIDTH;
        const lk_ray ray = lk_ray_of(&t->lens, (float)x, (float)y);
        t->a[i] = ray.a;
        t->b[i] = ray.b;
        t->scale[i] = ray.scale;
    }
    find_limits(t);
    for (t->first_channel = 0; t->first_channel < scene->channels; t->first_channel += CHUNK) {
        t->channels = lk_min(CHUNK, scene->channels - t->first_channel);
        blend_tile(t);
        for (int i = 0; i < PIXELS; i++) {
            const int x = t->box.left + i % LK_TILE_WIDTH, y = t->box.top + i / LK_TILE_WIDTH;
            if (x >= scene->width || y >= scene->height) {
                continue;
            }
            const lk_output output = lk_output_at(&t->args->call, t->view, x, y, blend_at(t, i));
            for (int c = 0; c < t->channels; c++) {
                lk_write_channel(scene, output, t->first_channel + c, blend_at(t, i),
                                 t->sums[c][i]);
            }
            if (t->first_channel == 0) {
                write_pixel(t, i, x, y);
            }
        }
    }
}

static void draw_row(const void *context, int task) {
    tile t;
    t.args = context;
    const lk_sphere_scene *scene = &t.args->call.scene;
    const int rows = lk_ceil_div(scene->height, LK_TILE_HEIGHT);
    t.view = task / rows;
    t.first_channel = 0;
    t.lens = t.args->trace.views[t.view].lens;
    for (int column = 0; column < lk_ceil_div(scene->width, LK_TILE_WIDTH); column++) {
        t.box = lk_tile_at(column, task % rows);
        draw_tile(&t);
    }
}

lk_status LK_CPU_BUILD(lk_draw_spheres)(const lk_draw_args *args, lk_target target) {
    (void)target;
    const lk_sphere_scene *scene = &args->call.scene;
    lk_parallel_for(scene->views * lk_ceil_div(scene->height, LK_TILE_HEIGHT), draw_row, args);
    return LK_OK;
}
