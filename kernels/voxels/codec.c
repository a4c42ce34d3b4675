/* A code is predicted by the mean of the three cells before it, one along each axis. Its residual
   becomes a few yes-or-no questions, which an adaptive binary arithmetic coder answers with odds
   that depend on how that mean rounded, how far those cells differ, and how the cell's earlier
   columns went. One body serves both directions, so that they cannot drift apart. */
#include "voxels/codec.h"

#include <stdlib.h>

enum { LEANS = 4, SIDES = 3, ROUGHNESSES = 10, SURPRISES = 4 };
enum { CONTEXTS = LEANS * SIDES * ROUGHNESSES * SURPRISES };

/* The questions of one context. */
enum { IS_ZERO, IS_AGAINST, FIRST_LONGER, LONGER = FIRST_LONGER + 2, TOP_BIT = LONGER + 9 };
enum { QUESTIONS = TOP_BIT + 3, LONGEST = 32 };

enum { EVEN = 1 << 15, SETTLED = 63 };

typedef struct {
    uint16_t yes;   /* in 65536ths */
    uint16_t asked; /* up to SETTLED */
} odds;

typedef struct {
    uint32_t low, high, seen;
    uint8_t *bytes;
    int64_t used, room;
    bool decoding;
} coder;

LK_INLINE int bit_length(uint64_t value) {
    return 63 - __builtin_clzll(2 * value + 1);
}

LK_INLINE void shift_byte(coder *state) {
    const bool fits = state->used < state->room;
    if (state->decoding) {
        state->seen = state->seen << 8 | (fits ? state->bytes[state->used] : 0);
    } else if (fits) {
        state->bytes[state->used] = state->low >> 24;
    }
    state->used++;
    state->low <<= 8;
    state->high = state->high << 8 | 255;
}

/* Here and below, a decoder ignores the value that it is given, and returns the one it reads. */
LK_INLINE bool code_bit(coder *state, uint32_t yes, bool bit) {
    const uint32_t middle =
        state->low + (uint32_t)((uint64_t)(state->high - state->low) * yes >> 16);
    bit = state->decoding ? state->seen <= middle : bit;
    state->low = bit ? state->low : middle + 1;
    state->high = bit ? middle : state->high;
    while ((state->low ^ state->high) >> 24 == 0) {
        shift_byte(state);
    }
    return bit;
}

LK_INLINE bool ask(coder *state, odds *question, bool answer) {
    answer = code_bit(state, question->yes, answer);
    const int rate = bit_length(question->asked + 1);
    question->yes += answer ? (65535 - question->yes) >> rate : -(question->yes >> rate);
    question->asked += question->asked < SETTLED;
    return answer;
}

LK_INLINE int64_t code_residual(coder *state, odds questions[QUESTIONS], int64_t residual) {
    if (ask(state, &questions[IS_ZERO], residual == 0)) {
        return 0;
    }
    const bool against = ask(state, &questions[IS_AGAINST], residual < 0);
    const int64_t size = llabs(residual);
    int length = 1;
    odds *longer = &questions[FIRST_LONGER + against];
    while (length < LONGEST && ask(state, longer, size >> length)) {
        longer = &questions[lk_min(LONGER + length - 1, TOP_BIT - 1)];
        length++;
    }
    int64_t found = 1;
    for (int bit = length - 2; bit >= 0; bit--) {
        odds *top = &questions[lk_min(TOP_BIT + bit, QUESTIONS - 1)];
        found += found + (found == 1 ? ask(state, top, size >> bit & 1)
                                     : code_bit(state, EVEN, size >> bit & 1));
    }
    return against ? -found : found;
}

/* The codes of the cells that predict one. */
typedef struct {
    const int32_t *cells[3]; /* those that are missing repeat the first */
    int weights[3];          /* in sixths */
    bool alone;              /* there are fewer than two */
} neighbours;

/* `behind` trails `cell` by each stride. */
LK_INLINE neighbours find_neighbours(const lk_codec_args *args, int cell, int behind[3]) {
    const int32_t *previous = args->codes + (int64_t)lk_max(cell - 1, 0) * args->columns;
    neighbours found = {{previous}};
    int count = 0;
    for (int a = 0; a < 3; a++) {
        const uint64_t here = args->offsets[cell], stride = args->strides[a];
        while (behind[a] < cell && here - args->offsets[behind[a]] > stride) {
            behind[a]++;
        }
        if (behind[a] < cell && here - args->offsets[behind[a]] == stride) {
            found.cells[count++] = args->codes + (int64_t)behind[a] * args->columns;
        }
    }
    found.alone = count < 2;
    count = lk_max(count, 1);
    for (int i = 0; i < 3; i++) {
        found.cells[i] = found.cells[i < count ? i : 0];
        found.weights[i] = i < count ? 6 / count : 0;
    }
    return found;
}

LK_INLINE int64_t code_cells(const lk_codec_args *args, bool decoding) {
    odds(*const table)[CONTEXTS][QUESTIONS] = args->workspace;
    for (size_t i = 0; i < lk_codec_bytes(args->columns) / sizeof(odds); i++) {
        ((odds *)args->workspace)[i] = (odds){EVEN, 0};
    }
    coder state = {0, UINT32_MAX, 0, args->bytes, 0, args->room, decoding};
    for (int i = 0; decoding && i < 4; i++) {
        shift_byte(&state);
    }
    const int columns = args->columns;
    int behind[3] = {0};
    for (int cell = 0; cell < args->cells && state.used <= state.room; cell++) {
        const neighbours near = find_neighbours(args, cell, behind);
        int32_t *codes = args->codes + (int64_t)cell * columns;
        int surprise = 0;
        for (int column = 0; column < columns; column++) {
            const int32_t a = cell ? near.cells[0][column] : 0,
                          b = cell ? near.cells[1][column] : 0,
                          c = cell ? near.cells[2][column] : 0;
            const int64_t sixths = (int64_t)a * near.weights[0] + (int64_t)b * near.weights[1] +
                                   (int64_t)c * near.weights[2];
            const int64_t lift = 1LL << 32; /* so that the division rounds down */
            const int64_t guess = (int64_t)((uint64_t)(sixths + 3 + 6 * lift) / 6) - lift;
            const int lean = (int)(sixths - 6 * guess), sign = lean < 0 ? -1 : 1;
            const int64_t range = (int64_t)lk_max(a, lk_max(b, c)) - lk_min(a, lk_min(b, c));
            const int roughness = bit_length(near.alone ? (llabs(guess) + 3) / 4 : range);
            int context = abs(lean) * SIDES + (guess != 0) + (guess * sign > 0);
            context = context * ROUGHNESSES + lk_min(roughness, ROUGHNESSES - 1);
            context = context * SURPRISES + (surprise > 7) + (surprise > 23) + (surprise > 63);
            const int64_t residual = code_residual(&state, table[column][context],
                                                   decoding ? 0 : (codes[column] - guess) * sign);
            if (decoding) {
                codes[column] = (int32_t)(uint32_t)(guess + residual * sign);
            }
            const int missed = llabs(residual) < 8 ? (int)llabs(residual) : 8;
            surprise = column ? surprise * 3 / 4 + 16 * missed : 0;
        }
    }
    for (int i = 0; !decoding && i < 4; i++) {
        shift_byte(&state);
    }
    return state.used;
}

size_t lk_codec_bytes(int columns) {
    return sizeof(odds) * QUESTIONS * CONTEXTS * columns;
}

int64_t lk_encode_cells(const lk_codec_args *args) {
    return code_cells(args, false);
}

int64_t lk_decode_cells(const lk_codec_args *args) {
    return code_cells(args, true);
}
