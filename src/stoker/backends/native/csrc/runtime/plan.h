/* A model as a list of operations on numbered buffers, and the running of one step.
 *
 * Functions that return a string return NULL on success, and otherwise what is wrong. Whatever
 * they accept is safe to run. */
#pragma once

#include "../isa/kernels.h"
#include "pool.h"

enum {
    MAX_WIDTH = 1 << 22,       /* of a buffer or a matrix */
    MAX_STEP_TOKENS = 1 << 20, /* with the three below, keeps every count within an int */
    MAX_POSITION = 1 << 28,
    MAX_HEADS = 512,
    MAX_EXPERTS = 1024,
    MAX_BUFFERS = 1024,
    MAX_CACHES = 1024,
    MAX_SLOTS = 256,  /* for adapters */
    MAX_RANK = 16384, /* of all the changes to one matrix's parts */
    MAX_INPUTS = 3,
    OP_SCRATCHES = 3,
    ROW_BLOCK = 132, /* rows that share one pass over a panel; whole register tiles */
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

/* A matrix as Python gives it; its inputs are the width of what it multiplies. For experts and
 * heads, the spans hold one such matrix for each, end to end, but their gates and ups have one
 * input, and so one `balance` and one `squares`. */
typedef struct {
    Span tiles, bias;
    int outputs, bits;
    Span balance;     /* as in Matrix */
    Span squares;     /* as in Codes. A step may then have ROW_BLOCK tokens at most */
    LowRank *changes; /* by slot, once an adapter has changed it. The plan owns them */
} PackedMatrix;

/* A LowRank as Python gives it. */
typedef struct {
    Span tiles; /* tell which matrix it changes */
    Span a, b, firsts;
    int rank, span;
} PackedLowRank;

typedef struct {
    Span weight; /* padded to whole groups */
    float eps;
} NormWeights;

/* Columns of a buffer, and what is still to be done to each head of them: a norm, then rope. */
typedef struct {
    int buffer, start, width, head_size;
    NormWeights norm;
    int angles; /* a buffer that ANGLES wrote, or NO_BUFFER */
} Operand;

/* As stoker.protocol.kv_events.events.CacheGroup. */
typedef enum { FULL, WINDOW, STATE, KINDS } BlockKind;

/* The keys and values of one layer, or of several that share them. */
typedef struct {
    int kv_heads, head_size, window; /* 0: no window */
    int element_bytes;
    size_t offset; /* within a block of its kind */
} Cache;

static inline BlockKind cache_kind(const Cache *cache) { return cache->window ? WINDOW : FULL; }

typedef struct {
    Span weights, bias; /* padded to whole ROUTER_PANELs */
    Span scales;
    int experts, top_k;
    bool normalizes;
    /* As stoker.models.ops.SigmoidChoice. Without `choice_bias`, weights come from a softmax. */
    Span choice_bias;
    float eps;
    int groups, top_groups;
} Router;

/* A layer's state is each value head's strips, then the last [taps - 1][channels] inputs. A
 * convolution alone has no keys, and its value heads only divide the work. */
typedef struct {
    int key_heads, value_heads, key_size, value_size, taps;
    Span convolution; /* [taps][channels] */
    Span decay_rates, decay_biases;
    Span convolution_bias, skips;
    size_t offset;   /* within a state block; set by plan_add */
    Scratch journal; /* the inputs of the last step's drafted tokens, side by side in each row */
} DeltaRule;

static inline int delta_channels(const DeltaRule *rule) {
    return 2 * rule->key_heads * rule->key_size + rule->value_heads * rule->value_size;
}

static inline size_t delta_matrix_floats(const DeltaRule *rule) {
    return (size_t)rule->value_heads * rule->key_size * round_up(rule->value_size, STRIP);
}

/* As stoker.models.ops.Indexer. A block has its tokens' keys as bfloat16, then its groups' as
 * floats. */
typedef struct {
    NormWeights norm; /* of the keys */
    Span frequencies;
    int group, top;
    size_t offset; /* within a full block; set by plan_add */
} Indexer;

/* With x, y and z for the inputs, and otherwise as in stoker.models.ops:
 *
 * EMBED      output = scale * matrix[token]
 * ANGLES     output = scale * (cosines, then sines) of position * frequencies
 * LINEAR     output (+)= scale * matrix(x)
 * FLOAT_LINEAR  output = x times the weights of `router`, plus its bias
 * GATED_MLP  output (+)= scale * down(gating(gate, up)), where matrix(x) gives GROUP gates, then
 *            GROUP ups, and so on
 * EXPERTS    the same, summed over the experts that the router chooses from y
 * ATTENTION  x, y, z are queries, keys and values; `scale` is the softmax's. With x alone, it
 *            reads what an earlier operation cached
 * DELTA      x, y, z are qkv, decay and strength. With x and y alone it is a selective scan, and
 *            with x alone a convolution
 * PLAIN_MLP  output (+)= scale * down(activation(matrix(x)))
 * FULL_ATTENTION  as ATTENTION, but each sequence is whole, and nothing is cached
 * LAYER_NORM output = x, normalised, times the first row of `array`, plus its second;
 *            `scale` is eps
 * HEAD_LINEAR  each head of the output = its own matrix(that head of x)
 * JOIN       each head of the output = that head of x, of y, and of any z
 * INDEX      chooses, by the queries x and the keys y, what a sparse ATTENTION after it sees;
 *            `scale` is the rope's gain, and `output` is as in EXPORT
 * MATCH      output = for each head, the gate that x and y give
 * POSITION_GAIN  output = 1 + scale * log(1 + position / period)
 * COPY       output (+)= scale * x
 * ACTIVATE   output = activation(x); `scale` is SOFT_CAP's cap
 * MULTIPLY   output = x * y
 * CLAMP      output = x, held between `low` and `high`
 * GATHER     output = each wanted row of x, and beside it as many of the next as fill the output
 * IMPORT     output = the first rows of `array`
 * EXPORT     the first rows of `array` = x; `output` is x's buffer, which it leaves alone
 *
 * The x of a product may have a norm over its whole width. COPY and both kinds of attention take
 * any norm and rope, but for rope on values or with `accumulate`. All other inputs are plain. */
typedef enum {
    EMBED,
    ANGLES,
    LINEAR,
    GATED_MLP,
    EXPERTS,
    ATTENTION,
    DELTA,
    COPY,
    ACTIVATE,
    MULTIPLY,
    GATHER,
    IMPORT,
    EXPORT,
    HEAD_LINEAR,
    JOIN,
    POSITION_GAIN,
    INDEX,
    MATCH,
    PLAIN_MLP,
    FULL_ATTENTION,
    LAYER_NORM,
    CLAMP,
    FLOAT_LINEAR,
} OpKind;

typedef struct {
    OpKind kind;
    int num_inputs;
    Operand inputs[MAX_INPUTS];
    int output;
    float scale;
    bool accumulate;
    PackedMatrix matrix, down;
    Gating gating;
    Router router;
    Span frequencies;
    int cache;
    Span sinks;
    DeltaRule rule;
    Activation activation;
    Span array; /* rows of floats, without padding */
    int period;
    Indexer indexer;
    bool is_sparse, looks_ahead;
    float low, high;
    int radius, max_length;
    Span biases; /* [heads][bias_stride], in base 2, for offsets from -max_length on */
} Op;

/* Of an MLP. */
static inline int hidden_size(const Op *op) {
    return op->kind == PLAIN_MLP ? op->matrix.outputs : op->matrix.outputs / 2;
}

static inline size_t bias_stride(int max_length) { return (size_t)2 * max_length + BLOCK; }

typedef struct {
    const int32_t *data;
    size_t count;
} Ints;

/* Part of a step of one sequence, with no cache and no adapter. Buffers keep their contents from
 * one slice to the next. Only attention's keys and values, and what is gathered, are read whole. */
typedef struct {
    Range ops, rows, wanted_rows;
} Slice;

/* As stoker.backends.base.StepBatch. Its arrays must not change during the step. */
typedef struct {
    Ints token_ids, positions, past_lens, token_starts, block_ids, block_starts, wanted_rows;
    Ints window_block_ids, state_ids;
    Ints num_drafted, adapter_slots, lookaheads; /* may be empty */
    const Slice *slice;                          /* NULL for all of it */
    Span pools[KINDS];
    Span logits; /* stands in for the last operation's output: [wanted rows][its stride] */
} Step;

/* Some of `AdaptedRows.rows`, which have one adapter. */
typedef struct {
    int slot, first, end;
} SlotRun;

/* The rows of a step that have an adapter. */
typedef struct {
    int *rows; /* by slot, and then in order */
    SlotRun runs[MAX_SLOTS];
    SlotRun *tiles; /* the same runs, cut to THIN_ROWS */
    int num_runs, num_tiles;
    Scratch memory;
} AdaptedRows;

typedef struct {
    const Kernels *kernels;
    Pool *pool;
    Op *ops;
    int num_ops, num_buffers, num_caches;
    Buffer buffers[MAX_BUFFERS];
    Cache caches[MAX_CACHES];
    int vocab_size;    /* the smallest embedding's */
    size_t max_tokens; /* in a step */
    int max_length;    /* of a sequence's share of one */
    int gathered_rows; /* the most that a GATHER takes for a wanted row */
    size_t journal_rows;
    size_t block_bytes[KINDS]; /* over all layers of the kind */
    Scratch thread_memory;
    Scratch scratch[OP_SCRATCHES]; /* for whichever operation is running */
    AdaptedRows adapted_rows[2];   /* of all rows, and of the wanted ones */
    Scratch shrunk;
    Scratch chosen_keys;  /* the last INDEX's: [tokens][chosen_stride], as QueryRows.chosen */
    size_t chosen_stride; /* 0: every key is chosen */
} Plan;

/* building.c */
Plan *plan_create(const Kernels *kernels, int threads);
void plan_destroy(Plan *plan);
const char *plan_add_buffer(Plan *plan, int width, bool wanted_only);
const char *plan_add_cache(Plan *plan, int kv_heads, int head_size, int window, int element_bytes);
const char *plan_add(Plan *plan, Op op);
/* 0 if the sizes are out of range. */
size_t packed_bytes(int outputs, int inputs, int bits);

/* adapting.c. The slot's earlier changes are forgotten, even if these are refused. */
const char *plan_set_adapter(Plan *plan, int slot, const PackedLowRank *changes, size_t count);

/* checking.c */
const char *check_op(const Plan *plan, const Op *op);

/* step.c */
const char *plan_run(Plan *plan, const Step *step);
/* Takes the recurrent states through some of the last step's drafted tokens. In this step,
 * `token_ids` are their indices among all that were drafted, and only `token_starts`, `state_ids`
 * and `pools` are read besides. */
const char *plan_accept(Plan *plan, const Step *step);
