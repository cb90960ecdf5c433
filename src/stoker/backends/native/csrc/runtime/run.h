/* What the operations of a running step share. */
#pragma once

#include "plan.h"

typedef struct {
    float *data;
    size_t stride;
    int count, width;
} Rows;

static inline float *row_at(const Rows *rows, size_t row) {
    return rows->data + row * rows->stride;
}

/* Rows are too far apart for the CPU to see the next coming. It may be past the last. */
static inline void prefetch_floats(const float *base, size_t offset, int count) {
    for (int i = 0; i < count; i += 16)
        __builtin_prefetch((const void *)((uintptr_t)base + sizeof(float) * (offset + i)));
}

typedef struct {
    Plan *plan;
    const Step *step;
    Op *op;
    Rows inputs[MAX_INPUTS], output;
    Range due; /* where those are among their buffers' rows */
} Run;

Rows buffer_rows(const Plan *plan, const Step *step, int buffer); /* all, also in a slice */

static inline int sequence_of(const Step *step, int token) {
    int low = 0, high = (int)step->past_lens.count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(step->token_starts.data[middle] <= token ? &low : &high) = middle;
    }
    return low;
}

/* The later tokens that one sees. */
static inline int lookahead(const Run *run, int token) {
    return run->op->looks_ahead && run->step->lookaheads.count ? run->step->lookaheads.data[token]
                                                               : 0;
}

static inline int longest_chunk(const Step *step) {
    int longest = 0;
    for (size_t i = 0; i < step->past_lens.count; i++)
        longest = max_int(longest, step->token_starts.data[i + 1] - step->token_starts.data[i]);
    return longest;
}

/* `half` cosines, and then the sines. */
void compute_angles(int position, const float *frequencies, int half, float gain, float *out);

static inline size_t count_drafted(const Step *step) {
    size_t count = 0;
    for (size_t i = 0; i < step->num_drafted.count; i++) count += step->num_drafted.data[i];
    return count;
}

/* What is to be done to the heads of one of the operation's inputs. */
typedef struct {
    HeadRecipe recipe;
    Rows angles;
} Heads;

Heads heads_of(const Run *run, int input);

static inline const float *angles_at(const Heads *heads, int row) {
    return heads->recipe.rotary_half ? row_at(&heads->angles, row) : NULL;
}

void run_elementwise(
    const Run *run); /* elementwise.c: all that take each row alone, but products */

void run_float_product(const Run *run); /* products.c */

/* Each is false if memory ran out. */
bool run_product(const Run *run);        /* products.c: LINEAR and the MLPs */
bool run_head_products(const Run *run);  /* head_products.c */
bool run_experts(const Run *run);        /* experts.c */
bool run_attention(const Run *run);      /* attending.c */
bool run_full_attention(const Run *run); /* full_attention.c */
bool run_indexer(const Run *run);        /* indexing.c */
bool run_delta(const Run *run);          /* recurrence.c */

/* Puts the step's rows of a DELTA's journal back among its inputs. */
void read_journal(const Run *run);
