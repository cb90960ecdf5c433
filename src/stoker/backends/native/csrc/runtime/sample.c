#include "sample.h"

#include <math.h>
#include <string.h>

typedef struct {
    const Plan *plan;
    SamplingInput *inputs;
    int vocab_size;
    size_t capacity; /* of each of a thread's arrays */
} SamplingJob;

/* The highest value such that those at least as high weigh `goal` together, each weighing its own
 * value if `by_mass`, or else 1. Reorders `values`. */
static float threshold(float *values, int count, double goal, bool by_mass) {
    for (uint32_t random = 1;;) {
        random = random * 1664525 + 1013904223;
        float pivot = values[(uint64_t)random * count >> 32];
        /* Partitions without branches: first the higher values, then the equal ones. */
        int higher = 0;
        double weight = 0;
        for (int i = 0; i < count; i++) {
            float value = values[i];
            values[i] = values[higher];
            values[higher] = value;
            higher += value > pivot;
        }
        for (int i = 0; i < higher; i++) weight += by_mass ? values[i] : 1;
        if (higher && weight >= goal) {
            count = higher;
            continue;
        }
        int lower = 0;
        for (int i = higher; i < count; i++) {
            values[lower] = values[i];
            lower += values[i] < pivot;
        }
        goal -= weight + (count - higher - lower) * (by_mass ? (double)pivot : 1);
        if (goal <= 0 || !lower) return pivot;
        count = lower;
    }
}

/* Keeps the entries that are at least `floor`, in order. */
static int keep_from(float floor, int32_t *tokens, float *values, int count) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        tokens[kept] = tokens[i];
        values[kept] = values[i];
        kept += values[i] >= floor;
    }
    return kept;
}

static int keep_nucleus(double top_p, int32_t *tokens, float *weights, int count, float *spare) {
    double total = 0;
    for (int i = 0; i < count; i++) total += weights[i];
    /* All weights below this together are less than what top-p leaves out. */
    count = keep_from(fminf((float)(0.999 * (1 - top_p) * total / count), 0.5f), tokens, weights,
                      count);
    memcpy(spare, weights, sizeof(float) * count);
    return keep_from(threshold(spare, count, top_p * total, true), tokens, weights, count);
}

static int race(uint64_t key, const int32_t *tokens, const float *weights, int count) {
    int winner = NO_TOKEN;
    double best_time = INFINITY;
    for (int i = 0; i < count; i++) {
        uint64_t bits = (uint64_t)tokens[i] * 0x9E3779B97F4A7C15u + key;
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
        double uniform = ((double)(bits >> 32) + 0.5) * 0x1p-32;
        if (uniform >= best_time * weights[i]) continue; /* the logarithm is larger still */
        double time = -log1p(-uniform) / weights[i];
        if (time < best_time) best_time = time, winner = tokens[i];
    }
    return winner;
}

static int sample_token(const SamplingJob *job, const SamplingInput *input, float *memory) {
    const Kernels *kernels = job->plan->kernels;
    int size = job->vocab_size, runs = ceil_div(size, MAXIMA_RUN);
    float *maxima = memory, *values = maxima + job->capacity, *spare = values + job->capacity;
    int32_t *tokens = (int32_t *)(spare + job->capacity);
    if (!kernels->run_maxima(input->logits, size, maxima)) return NO_TOKEN;
    float top = maxima[0];
    for (int run = 1; run < runs; run++) top = maxima[run] > top ? maxima[run] : top;
    if (!isfinite(top)) return NO_TOKEN;

    float floor =
        (float)(top + input->temperature * (input->min_p > 1e-13 ? log(input->min_p) : -30));
    if (input->top_k && input->top_k <= runs) { /* the top k are no lower than the top k maxima */
        memcpy(spare, maxima, sizeof(float) * runs);
        floor = fmaxf(floor, threshold(spare, runs, input->top_k, false));
    }
    int count = 0;
    for (int run = 0; run < runs; run++) {
        if (maxima[run] < floor) continue;
        for (int token = run * MAXIMA_RUN; token < min_int((run + 1) * MAXIMA_RUN, size); token++) {
            tokens[count] = token;
            values[count] = input->logits[token];
            count += values[count] >= floor;
        }
    }
    if (!count) return NO_TOKEN; /* another thread is editing the logits */
    if (input->temperature == 0) return tokens[0];
    if (input->top_k && input->top_k < count) {
        memcpy(spare, values, sizeof(float) * count);
        count = keep_from(threshold(spare, count, input->top_k, false), tokens, values, count);
    }
    kernels->exponentiate(values, count, top, (float)input->temperature);
    if (input->top_p < 1) count = keep_nucleus(input->top_p, tokens, values, count, spare);
    return race(input->key, tokens, values, count);
}

static void sample_one(void *context, int index, int thread) {
    const SamplingJob *job = context;
    float *memory = (float *)job->plan->thread_memory.data + 4 * job->capacity * thread;
    job->inputs[index].token = sample_token(job, &job->inputs[index], memory);
}

const char *sample_tokens(Plan *plan, SamplingInput *inputs, int count, int vocab_size) {
    if (vocab_size < 1 || vocab_size > MAX_WIDTH) return "the vocabulary's size is out of range";
    for (const SamplingInput *d = inputs; d < inputs + count; d++)
        if (!(d->temperature == 0 || (d->temperature >= 1e-6 && d->temperature <= 1e6)) ||
            d->top_k < 0 || !(d->top_p >= 0 && d->top_p <= 1) || !(d->min_p >= 0 && d->min_p <= 1))
            return "a sampling setting is out of range";
    SamplingJob job = {plan, inputs, vocab_size, round_up(vocab_size, 16) + 16};
    if (!scratch_reserve(&plan->thread_memory,
                         4 * sizeof(float) * job.capacity * pool_size(plan->pool)))
        return OUT_OF_MEMORY;
    pool_run(plan->pool, sample_one, &job, count);
    pool_rest(plan->pool);
    return NULL;
}
