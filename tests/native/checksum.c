/* Runs a small model on every instruction set that the CPU offers, and prints a checksum of the
 * logits and draws for each. It needs no Python, so it can run under emulation. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime/draw.h"

enum { VOCAB = 75, HIDDEN = 100, HEADS = 6, KV_HEADS = 2, HEAD = 40, TOKENS = 540, BLOCKS = 17 };
enum { X, QKV, ROPE, ATTENDED, WANTED, LOGITS };

static uint32_t state;
static void *allocations[64];
static int num_allocations;

static Span allocate(size_t bytes) {
    return (Span){allocations[num_allocations++] = calloc(1, bytes), bytes};
}

static Span random_floats(int count, float scale) {
    Span span = allocate(sizeof(float) * count);
    for (int i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        ((float *)span.data)[i] = scale * ((float)(state >> 8) / (1 << 23) - 1);
    }
    return span;
}

static PackedMatrix matrix(const Kernels *kernels, int outputs, int inputs, int bits) {
    const float *values = random_floats(outputs * inputs, 0.2f).data;
    Span tiles = allocate(packed_bytes(outputs, inputs, bits));
    for (int row = 0; row < outputs; row += PANEL)
        kernels->pack_panel(values + row * inputs, min_int(PANEL, outputs - row), inputs, bits,
                            (uint8_t *)tiles.data + row / PANEL * packed_bytes(1, inputs, bits));
    return (PackedMatrix){tiles, random_floats(round_up(outputs, PANEL), 0.1f), outputs, bits};
}

static void check(const char *problem) {
    if (problem) fprintf(stderr, "%s\n", problem), exit(1);
}

static Plan *build(const Kernels *k) {
    Plan *plan = plan_create(k, 3);
    int widths[] = {HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD, 36, HEADS * HEAD, HIDDEN, VOCAB};
    for (int i = X; i <= LOGITS; i++) check(plan_add_buffer(plan, widths[i], i >= WANTED));
    /* One call to a statement, because the order within an initialiser is unspecified. */
    NormWeights norm = {random_floats(128, 1), 1e-5f};
    NormWeights head_norm = {random_floats(64, 2), 1e-5f};
    check(plan_add(plan,
                   (Op){EMBED, .output = X, .scale = 3, .matrix = matrix(k, VOCAB, HIDDEN, 7)}));
    check(plan_add(plan,
                   (Op){ANGLES, .output = ROPE, .scale = 1, .frequencies = random_floats(18, 1)}));
    for (int layer = 0; layer < 2; layer++) {
        AttentionSettings heads = {ROPE,        HEADS,     KV_HEADS,  HEAD,
                                   150 * layer, head_norm, head_norm, 0};
        check(plan_add(plan, (Op){LINEAR, X, QKV, 1, false, norm,
                                  .matrix = matrix(k, widths[QKV], HIDDEN, layer ? 4 : 8)}));
        check(plan_add(plan, (Op){ATTENTION, QKV, ATTENDED, 0.2f, .attention = heads}));
        check(plan_add(plan, (Op){LINEAR, ATTENDED, X, 1, true,
                                  .matrix = matrix(k, HIDDEN, HEADS * HEAD, 7)}));
        PackedMatrix down = matrix(k, HIDDEN, 128, layer ? 8 : 4);
        check(plan_add(
            plan, (Op){GATED_MLP, X, X, 1, true, norm, matrix(k, 256, HIDDEN, 8), .down = down}));
    }
    check(plan_add(plan, (Op){GATHER, X, .output = WANTED}));
    check(plan_add(
        plan, (Op){LINEAR, WANTED, LOGITS, 1, false, norm, .matrix = matrix(k, VOCAB, HIDDEN, 7)}));
    return plan;
}

static uint32_t checksum(const Kernels *kernels) {
    state = 1;
    Plan *plan = build(kernels);
    Span cache = allocate(BLOCKS * plan->block_bytes), logits = allocate(128 * sizeof(float));
    int32_t tokens[TOKENS], positions[TOKENS], blocks[BLOCKS];
    for (int i = 0; i < TOKENS; i++) tokens[i] = i * i % VOCAB, positions[i] = i;
    for (int i = 0; i < BLOCKS; i++) blocks[i] = i * 5 % BLOCKS;

    uint32_t sum = 0;
    const int sizes[] = {1, 2, 3, 200, 13, 300, 1, 2, 7, 11};
    for (int32_t past = 0, step = 0; past < TOKENS; past += sizes[step++]) {
        int32_t count = sizes[step], starts[] = {0, count}, block_starts[] = {0, BLOCKS},
                last = count - 1;
        Step batch = {{tokens + past, count},
                      {positions + past, count},
                      {&past, 1},
                      {starts, 2},
                      {blocks, BLOCKS},
                      {block_starts, 2},
                      {&last, 1},
                      cache,
                      logits};
        check(plan_run(plan, &batch));
        Draw draw = {logits.data, 0.8, 0.9, 0, 20, past, 0};
        check(draw_tokens(plan, &draw, 1, VOCAB));
        if (draw.token == NO_TOKEN) check("the logits are not finite");
        for (int i = 0; i < VOCAB; i++) sum = sum * 31 + ((uint32_t *)logits.data)[i] + draw.token;
    }
    plan_destroy(plan);
    while (num_allocations) free(allocations[--num_allocations]);
    return sum;
}

int main(void) {
    const Kernels *sets[MAX_KERNEL_SETS];
    for (int i = 0, count = usable_kernels(sets); i < count; i++)
        printf("%s %08x\n", sets[i]->name, checksum(sets[i]));
}
