/* Building a plan, and laying out its cache. */
#include <stdlib.h>
#include <string.h>

#include "plan.h"

const char OUT_OF_MEMORY[] = "out of memory";

bool scratch_reserve(Scratch *scratch, size_t bytes) {
    if (scratch->data && bytes <= scratch->bytes) return true;
    free(scratch->data);
    scratch->bytes = bytes / 128 * 128 + 128;
    scratch->data = aligned_alloc(128, scratch->bytes);
    if (scratch->data) memset(scratch->data, 0, scratch->bytes);
    return scratch->data != NULL;
}

Plan *plan_create(const Kernels *kernels, int threads) {
    Plan *plan = calloc(1, sizeof(Plan));
    if (!plan) return NULL;
    *plan = (Plan){.kernels = kernels,
                   .pool = pool_create(threads),
                   .vocab_size = MAX_WIDTH,
                   .max_tokens = MAX_STEP_TOKENS,
                   .max_length = MAX_STEP_TOKENS,
                   .gathered_rows = 1};
    if (plan->pool) return plan;
    free(plan);
    return NULL;
}

void plan_destroy(Plan *plan) {
    if (!plan) return;
    pool_destroy(plan->pool);
    for (int i = 0; i < plan->num_buffers; i++) free(plan->buffers[i].memory.data);
    for (int i = 0; i < OP_SCRATCHES; i++) free(plan->scratch[i].data);
    for (int i = 0; i < plan->num_ops; i++) {
        free(plan->ops[i].rule.journal.data);
        free(plan->ops[i].matrix.changes);
        free(plan->ops[i].down.changes);
    }
    for (int i = 0; i < 2; i++) free(plan->adapted_rows[i].memory.data);
    free(plan->shrunk.data);
    free(plan->chosen_keys.data);
    free(plan->thread_memory.data);
    free(plan->ops);
    free(plan);
}

const char *plan_add_buffer(Plan *plan, int width, bool wanted_only) {
    if (width < 1 || width > MAX_WIDTH) return "a buffer's width is out of range";
    if (plan->num_buffers == MAX_BUFFERS) return "there are too many buffers";
    plan->buffers[plan->num_buffers++] = (Buffer){.width = width, .wanted_only = wanted_only};
    return NULL;
}

const char *plan_add_cache(Plan *plan, int kv_heads, int head_size, int window, int element_bytes) {
    if (head_size < 1 || head_size > MAX_HEAD) return "the head size is out of range";
    if (kv_heads < 1 || kv_heads > MAX_HEADS) return "the number of KV heads is out of range";
    if (window < 0) return "the window is negative";
    if (element_bytes != 1 && element_bytes != 2) return "an element has 1 or 2 bytes";
    if (plan->num_caches == MAX_CACHES) return "there are too many caches";
    Cache cache = {kv_heads, head_size, window, element_bytes, 0};
    cache.offset = plan->block_bytes[cache_kind(&cache)];
    plan->block_bytes[cache_kind(&cache)] +=
        kv_heads * page_bytes(padded_head(head_size), element_bytes);
    plan->caches[plan->num_caches++] = cache;
    return NULL;
}

size_t packed_bytes(int outputs, int inputs, int bits) {
    if (outputs < 1 || outputs > MAX_WIDTH || inputs < 1 || inputs > MAX_WIDTH) return 0;
    if (bits < 4 || bits > 8) return 0;
    return (size_t)ceil_div(outputs, PANEL) * ceil_div(inputs, GROUP) * tile_bytes(bits);
}

static void limit_tokens(Plan *plan, size_t count) {
    if (count < plan->max_tokens) plan->max_tokens = count;
}

const char *plan_add(Plan *plan, Op op) {
    const char *problem = check_op(plan, &op);
    if (problem) return problem;
    Op *ops = realloc(plan->ops, (plan->num_ops + 1) * sizeof(Op));
    if (!ops) return OUT_OF_MEMORY;
    if (op.kind == EMBED) plan->vocab_size = min_int(plan->vocab_size, op.matrix.outputs);
    if (op.matrix.squares.data || op.down.squares.data) limit_tokens(plan, ROW_BLOCK);
    if (op.kind == IMPORT || op.kind == EXPORT) {
        int width = op.kind == IMPORT ? plan->buffers[op.output].width : op.inputs[0].width;
        limit_tokens(plan, op.array.bytes / sizeof(float) / width);
    }
    if (op.kind == FULL_ATTENTION) plan->max_length = min_int(plan->max_length, op.max_length);
    if (op.kind == GATHER)
        plan->gathered_rows =
            max_int(plan->gathered_rows, plan->buffers[op.output].width / op.inputs[0].width);
    if (op.kind == INDEX) {
        int element_bytes =
            (int)(sizeof(uint16_t) * BLOCK + sizeof(float) * BLOCK / op.indexer.group);
        op.indexer.offset = plan->block_bytes[FULL];
        plan->block_bytes[FULL] += round_up(element_bytes * op.inputs[1].width, 64);
    }
    if (op.kind == DELTA) {
        plan->journal_rows = 0;
        int history = round_up((op.rule.taps - 1) * delta_channels(&op.rule), STRIP);
        op.rule.offset = plan->block_bytes[STATE];
        plan->block_bytes[STATE] += sizeof(float) * (delta_matrix_floats(&op.rule) + history);
    }
    plan->ops = ops;
    plan->ops[plan->num_ops++] = op;
    return NULL;
}
