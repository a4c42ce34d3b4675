/* Carves a caller's workspace into aligned buffers. With a NULL base it only measures, so one
   function gives both a workspace's size and its layout. */
#ifndef LK_CORE_ARENA_H
#define LK_CORE_ARENA_H

#include "core/common.h"

enum { LK_ARENA_ALIGNMENT = 256 };

typedef struct {
    char *base;
    size_t used;
    bool fixed; /* align offsets, not addresses, so that the contents can be moved */
} lk_arena;

LK_INLINE void *lk_arena_take(lk_arena *arena, size_t bytes) {
    const size_t padding =
        -((arena->fixed ? 0 : (uintptr_t)arena->base) + arena->used) % LK_ARENA_ALIGNMENT;
    const size_t start = arena->used + padding;
    arena->used = start + bytes;
    return arena->base ? arena->base + start : NULL;
}

/* Bytes that hold everything taken so far, wherever the workspace starts. */
LK_INLINE size_t lk_arena_size(const lk_arena *arena) {
    return arena->used + LK_ARENA_ALIGNMENT;
}

#endif
