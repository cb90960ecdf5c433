/* The sampler's passes over a whole row of logits. */
#pragma once

static bool run_maxima(const float *values, int count, float *maxima) {
    vi is_number = splat_i(-1);
    float tail[MAXIMA_RUN];
    for (int start = 0; start < count; start += MAXIMA_RUN) {
        const float *run = values + start;
        if (count - start < MAXIMA_RUN) {
            for (int i = 0; i < MAXIMA_RUN; i++) tail[i] = i < count - start ? run[i] : -INF;
            run = tail;
        }
        vf highest = splat_f(-INF);
        UNROLLED_FOR (int i = 0; i < MAXIMA_RUN; i += LANES) {
            is_number &= load_f(run + i) <= INF;
            highest = vmax(highest, load_f(run + i));
        }
        *maxima++ = highest_lane(highest)[0];
    }
    for (int lane = 0; lane < LANES; lane++)
        if (!is_number[lane]) return false;
    return true;
}

static void exponentiate(float *values, int count, float top, float temperature) {
    for (int i = 0; i < count; i += LANES)
        store_f(values + i, vexp2((load_f(values + i) - top) * (LOG2_E / temperature)));
}
