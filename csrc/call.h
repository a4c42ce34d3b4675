/* One call of a kernel: its tensors borrowed and checked, their device made current, and its
   stream ordered against their frameworks' streams on the way in and out.

       lk_call call = {.name = "decode", .args = table, .count = COUNT};
       if (lk_call_begin(&call, tensors, stream) < 0) {
           return NULL;
       }
       ... status = kernel(..., call.target) ...
       return lk_call_end(&call, status);                                                        */
#ifndef LK_CALL_H
#define LK_CALL_H

#include "args.h"

typedef struct {
    const char *name;
    const lk_arg *args;
    int count;
    lk_sizes sizes; /* may start with sizes that the binding knows */

    /* Set by lk_call_begin. */
    lk_tensor tensors[LK_MAX_ARGS];
    lk_target target;

    int previous_device;
    bool synchronize; /* some owner's stream is unknown */
    int owner_count;
    void *owners[LK_MAX_ARGS]; /* the owners' streams, other than the call's own */
} lk_call;

/* `tensors` is a tuple in the table's order; `stream` may be None. On failure it has raised and
   released everything. */
int lk_call_begin(lk_call *call, PyObject *tensors, PyObject *stream);

/* Releases everything, and returns None or raises for `status`. */
PyObject *lk_call_end(lk_call *call, lk_status status);

/* Releases everything, before anything has run. */
void lk_call_abandon(lk_call *call);

/* Releases everything, and raises ValueError. For what a table cannot express. */
PyObject *lk_call_refuse(lk_call *call, const char *format, ...);

#endif
