/* The operations that no product or attention could absorb, divided among the threads by row. */
#include <math.h>
#include <string.h>

#include "run.h"

enum { TASK_FLOATS = 16384 }; /* less work is not worth handing to another thread */

static int task_rows(const Run *run) { return ceil_div(TASK_FLOATS, run->output.width); }

static void join_heads(const Run *run, int row, float *out) {
    const Operand *parts = run->op->inputs;
    for (int head = 0; head < parts->width / parts->head_size; head++)
        for (int i = 0; i < run->op->num_inputs; out += parts[i++].head_size)
            memmove(out, row_at(&run->inputs[i], row) + head * parts[i].head_size,
                    sizeof(float) * parts[i].head_size);
}

static void match_heads(const Run *run, int row, float *out) {
    const float *x = row_at(&run->inputs[0], row), *y = row_at(&run->inputs[1], row);
    int heads = run->output.width, size = run->inputs[0].width / heads;
    for (int head = 0; head < heads; head++) {
        double sum = 0;
        for (int i = 0; i < size; i++) sum += (double)*x++ * *y++;
        double magnitude = fabs(sum) / sqrt(size);
        out[head] = (float)(sqrt(magnitude < 1e-6 ? 1e-6 : magnitude) * ((sum > 0) - (sum < 0)));
    }
    run->plan->kernels->activate(SIGMOID, 0, out, heads, out);
}

static void clamp(const float *x, int width, float low, float high, float *out) {
    for (int i = 0; i < width; i++) {
        float raised = x[i] < low ? low : x[i];
        out[i] = raised > high ? high : raised;
    }
}

static void compute_rows(void *context, int task, int thread) {
    (void)thread;
    const Run *run = context;
    const Op *op = run->op;
    const Kernels *kernels = run->plan->kernels;
    Heads heads = heads_of(run, 0);
    int width = run->output.width, first = task * task_rows(run);
    for (int row = first; row < min_int(first + task_rows(run), run->output.count); row++) {
        const float *x = row_at(&run->inputs[0], row);
        float *out = row_at(&run->output, row);
        if (op->kind == ACTIVATE)
            kernels->activate(op->activation, op->scale, x, width, out);
        else if (op->kind == LAYER_NORM)
            kernels->layer_norm(x, width, op->array.data, op->scale, out);
        else if (op->kind == CLAMP)
            clamp(x, width, op->low, op->high, out);
        else if (op->kind == JOIN)
            join_heads(run, row, out);
        else if (op->kind == MATCH)
            match_heads(run, row, out);
        else if (op->kind == MULTIPLY)
            kernels->multiply(x, row_at(&run->inputs[1], row), run->inputs[1].width == 1, width,
                              out);
        else
            for (int start = 0; start < width; start += heads.recipe.size)
                kernels->copy_head(&heads.recipe, x + start, angles_at(&heads, row), op->scale,
                                   op->accumulate, out + start);
    }
}

void run_elementwise(const Run *run) {
    pool_run(run->plan->pool, compute_rows, (void *)run,
             ceil_div(run->output.count, task_rows(run)));
}
