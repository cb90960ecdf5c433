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
} SamplingInput;

/* On the plan's threads. Returns NULL, or what is wrong. */
const char *sample_tokens(Plan *plan, SamplingInput *inputs, int count, int vocab_size);
