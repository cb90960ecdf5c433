/* Sampling, as backends/sampling.py defines it. */
#pragma once

#include "plan.h"

enum { NO_TOKEN = -1 };

typedef struct {
    const float *logits;
    double temperature, top_p, min_p;
    int top_k;
    uint64_t key;
    int token; /* the result */
} Draw;

/* On the plan's threads. Returns NULL, or what is wrong. */
const char *draw_tokens(Plan *plan, Draw *draws, int count, int vocab_size);
