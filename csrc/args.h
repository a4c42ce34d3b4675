/* Argument tables: one per operation, from which every check and message follows. */
#ifndef LK_ARGS_H
#define LK_ARGS_H

#include "tensor.h"

enum { LK_MAX_ARGS = 22, LK_MAX_ARG_RANK = 4, LK_MAX_NAMED = 24 };

#define LK_TYPE(dtype) (1u << (dtype))
#define F16 LK_TYPE(LK_FLOAT16)
#define F32 LK_TYPE(LK_FLOAT32)
#define INT32 LK_TYPE(LK_INT32)
#define BYTES LK_TYPE(LK_UINT8)
#define FP8 (BYTES | LK_TYPE(LK_E4M3))
#define LK_IMAGE_TYPES                                                                             \
    (LK_TYPE(LK_UINT8) | LK_TYPE(LK_UINT16) | LK_TYPE(LK_FLOAT16) | LK_TYPE(LK_FLOAT32))

/* An argument is a required, contiguous input unless its flags say otherwise. */
enum {
    LK_OUTPUT = 1,
    LK_OPTIONAL = 2,
    LK_PITCHED = 4,  /* contiguous but for the first axis */
    LK_STRIDED = 8,  /* any strides; for inputs only */
    LK_BATCHED = 16, /* the first axis may be absent; it is then added, with size 1 and stride 0 */
    LK_BROADCAST = 32,  /* likewise all axes but the last */
    LK_IN_PLACE = 64,   /* an output that may be the first argument itself, which has its layout */
    LK_ANY_SHAPE = 128, /* of any rank, even 0; the binding checks the shape */
};

/* A fixed size, or a name that must mean one size throughout a call. */
typedef struct {
    int64_t size;
    const char *name;
} lk_dim;

#define LK_NAMED(text) {.name = (text)}
#define LK_FIXED(count) {.size = (count)}

typedef struct {
    const char *name;
    unsigned dtypes; /* LK_TYPE bits */
    lk_dim dims[LK_MAX_ARG_RANK];
    unsigned flags;
} lk_arg;

/* The sizes that names have taken so far, and where each came from. */
typedef struct {
    int count;
    struct {
        const char *name, *origin;
        int64_t size;
    } entries[LK_MAX_NAMED];
} lk_sizes;

void lk_name_size(lk_sizes *sizes, const char *name, int64_t size, const char *origin);

/* These return -1 with a ValueError that continues a sentence begun by the argument's name. */
int lk_check_argument(const lk_arg *arg, lk_tensor *tensor, lk_sizes *sizes);
int lk_check_apart(const lk_tensor *output, const lk_tensor *other, const char *other_name);

int64_t lk_element_count(const lk_tensor *tensor);

/* Whether a checked vector of bytes is that long, and aligned for any vector type. */
bool lk_is_workspace(const lk_tensor *tensor, size_t bytes);

/* The data of a contiguous float32 NumPy array of that shape, or NULL. For small tables that reach
   a GPU as kernel arguments. */
void *lk_host_floats(PyObject *object, int64_t rows, int64_t columns);

/* A checked [H, W, C] tensor, or an absent one. */
lk_image lk_image_of(const lk_tensor *tensor);

#endif
