/* The entropy coder of .lkv files, on one CPU thread. docs/file-formats.md defines the bytes. */
#ifndef LK_VOXELS_CODEC_H
#define LK_VOXELS_CODEC_H

#include "core/common.h"

typedef struct {
    int cells, columns;
    int32_t *codes;         /* [cells, columns] */
    const int64_t *offsets; /* [cells], rising: where each lies in its volume */
    int64_t strides[3];     /* of that volume */
    uint8_t *bytes;
    int64_t room; /* in `bytes` */
    void *workspace;
} lk_codec_args;

LK_API size_t lk_codec_bytes(int columns);

/* Both return the bytes that the codes take. If that is more than the room, they stopped early. */
LK_API int64_t lk_encode_cells(const lk_codec_args *args);
LK_API int64_t lk_decode_cells(const lk_codec_args *args);

#endif
