/* A model as a list of operations on numbered buffers, and the running of one step.
 *
 * Functions that return a string return NULL on success, and otherwise what is wrong. Whatever
 * they accept is safe to run. */
#pragma once

#include "../isa/kernels.h"
#include "pool.h"

enum {
    MAX_WIDTH = 1 << 22,       /* of a buffer or a matrix */
    MAX_STEP_TOKENS = 1 << 20, /* with the two below, keeps every count within an int */
    MAX_POSITION = 1 << 28,
    MAX_HEADS = 512,
    MAX_BUFFERS = 64,
    NO_BUFFER = -1,
};

extern const char OUT_OF_MEMORY[];

/* Memory that the caller owns, and keeps alive for as long as the plan. */
typedef struct {
    void *data; /* NULL if it is optional and absent */
    size_t bytes;
} Span;

/* Memory that the plan owns. It only grows, and loses its contents when it does. */
typedef struct {
    void *data;
    size_t bytes;
} Scratch;

bool scratch_reserve(Scratch *scratch, size_t bytes);

typedef struct {
    int width;
    bool wanted_only; /* it has a row for each wanted token, rather than for each token */
    Scratch memory;
} Buffer;

static inline size_t buffer_stride(const Buffer *buffer) { return round_up(buffer->width, GROUP); }

/* A matrix as Python gives it; its inputs are the width of what it multiplies. */
typedef struct {
    Span tiles, bias;
    int outputs, bits;
} PackedMatrix;

typedef struct {
    Span weight;
    float eps;
} NormWeights;

typedef enum { EMBED, ANGLES, LINEAR, GATED_MLP, ATTENTION, GATHER } OpKind;

typedef struct {
    int angles; /* a buffer that ANGLES wrote, or NO_BUFFER */
    int heads, kv_heads, head_size, window;
    NormWeights query_norm, key_norm;
    size_t cache_offset; /* within a block; set by plan_add */
} AttentionSettings;

/* EMBED      output = scale * matrix[token]
 * ANGLES     output = scale * (cosines, then sines) of position * frequencies
 * LINEAR     output (+)= scale * matrix(norm(input))
 * GATED_MLP  output (+)= scale * down(silu(gate) * up), where `matrix` of norm(input) gives GROUP
 *            gates, then GROUP ups, and so on
 * ATTENTION  input is queries, keys and values side by side; `scale` is the softmax's
 * GATHER     output = the wanted rows of input */
typedef struct {
    OpKind kind;
    int input, output;
    float scale;
    bool accumulate;
    NormWeights norm;
    PackedMatrix matrix, down;
    Span frequencies;
    AttentionSettings attention;
} Op;

typedef struct {
    const int32_t *data;
    size_t count;
} Ints;

/* As stoker.core.backend.StepBatch. Its arrays must not change during the step. */
typedef struct {
    Ints token_ids, positions, past_lens, token_starts, block_ids, block_starts, wanted_rows;
    Span cache;
    Span logits; /* stands in for the last operation's output: [wanted rows][its stride] */
} Step;

typedef struct {
    const Kernels *kernels;
    Pool *pool;
    Op *ops;
    int num_ops, num_buffers;
    Buffer buffers[MAX_BUFFERS];
    int vocab_size;     /* the smallest embedding's */
    size_t block_bytes; /* of the cache, over all layers */
    Scratch codes[2], thread_memory, attention_tasks, split_partials;
} Plan;

/* building.c */
Plan *plan_create(const Kernels *kernels, int threads);
void plan_destroy(Plan *plan);
const char *plan_add_buffer(Plan *plan, int width, bool wanted_only);
const char *plan_add(Plan *plan, Op op);
/* 0 if the sizes are out of range. */
size_t packed_bytes(int outputs, int inputs, int bits);

/* step.c */
const char *plan_run(Plan *plan, const Step *step);
