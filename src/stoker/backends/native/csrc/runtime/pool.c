/* A job ends when its tasks are done, not when every thread has arrived, and the caller may take
 * any task. So a thread that has no core delays at most the one task that it holds, and one on a
 * slow core takes fewer. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    SPINS_PER_YIELD = 256,    /* a few microseconds */
    SLEEP_AFTER_NS = 2000000, /* longer than a thread waits for another inside a step */
    STACK_BYTES = 1 << 20,
};

/* Each thread has a run of consecutive tasks, which keeps its reads of memory sequential. It takes
 * them from the front, and other threads steal from the back. */
typedef struct {
    _Alignas(128) _Atomic uint64_t range; /* end << 32 | next */
    pthread_t handle;
    Pool *pool;
} Seat;

typedef struct {
    _Alignas(128) atomic_uint value;
    atomic_int sleepers;
    pthread_cond_t changed;
} Signal;

struct Pool {
    /* Read only by a thread that holds one of the job's tasks, so never while they are replaced. */
    Task *task;
    void *context;
    int size, started;
    pid_t owner;
    atomic_bool resting, stopping;
    pthread_mutex_t mutex;
    Signal posted, finished; /* each counts jobs */
    _Alignas(128) atomic_int unfinished;
    _Alignas(128) int num_jobs;
    int job_sizes[MAX_LISTED_JOBS];
    Seat seats[];
};

static _Atomic(const Pool *) latest_pool; /* to post a job; only ever compared */

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static bool changes_soon(Signal *signal, unsigned seen) {
    for (int spin = 0; spin < SPINS_PER_YIELD; spin++, relax())
        if (atomic_load_explicit(&signal->value, memory_order_acquire) != seen) return true;
    return false;
}

static bool may_spin(const Pool *pool, int thread) {
    return !atomic_load_explicit(&pool->resting, memory_order_relaxed) ||
           (thread < pool->size - 1 &&
            atomic_load_explicit(&latest_pool, memory_order_relaxed) == pool);
}

/* Spins, offering the core to other threads now and then, and at last sleeps. */
static void await_change(Pool *pool, int thread, Signal *signal, unsigned seen) {
    for (int64_t deadline = 0; may_spin(pool, thread);) {
        if (changes_soon(signal, seen)) return;
        if (!deadline)
            deadline = now_ns() + SLEEP_AFTER_NS;
        else if (now_ns() > deadline)
            break;
        sched_yield();
    }
    pthread_mutex_lock(&pool->mutex);
    signal->sleepers++;
    while (signal->value == seen) pthread_cond_wait(&signal->changed, &pool->mutex);
    signal->sleepers--;
    pthread_mutex_unlock(&pool->mutex);
}

static void announce(Pool *pool, Signal *signal) {
    signal->value++;
    if (signal->sleepers) {
        /* Taking the lock waits out a thread that is between its check and its sleep. */
        pthread_mutex_lock(&pool->mutex);
        pthread_mutex_unlock(&pool->mutex);
        pthread_cond_broadcast(&signal->changed);
    }
}

/* -1 if the seat has no task left. */
static int claim(Seat *seat, bool from_front) {
    uint64_t range = atomic_load_explicit(&seat->range, memory_order_relaxed);
    while ((uint32_t)range < range >> 32) {
        uint64_t rest = from_front ? range + 1 : range - (UINT64_C(1) << 32);
        if (atomic_compare_exchange_weak(&seat->range, &range, rest))
            return (int)(from_front ? (uint32_t)range : rest >> 32);
    }
    return -1;
}

/* Its own seat, and then those 1, 2, 4 and so on away, or else all. If every thread looked at
 * every seat, a job would move a number of cache lines that grows with the square of the threads.
 */
static void work(Pool *pool, int thread, bool at_every_seat) {
    for (int turn = 0; turn < pool->size; turn += at_every_seat || !turn ? 1 : turn) {
        Seat *seat = &pool->seats[(thread + turn) % pool->size];
        int done = 0;
        for (int task; (task = claim(seat, turn == 0)) >= 0; done++)
            pool->task(pool->context, task, thread);
        if (done && atomic_fetch_sub(&pool->unfinished, done) == done) {
            announce(pool, &pool->finished);
            return;
        }
    }
}

static void *serve(void *argument) {
    Seat *seat = argument;
    Pool *pool = seat->pool;
    int thread = (int)(seat - pool->seats);
    for (;;) {
        unsigned seen = pool->posted.value;
        if (pool->stopping) return NULL;
        work(pool, thread, false);
        await_change(pool, thread, &pool->posted, seen);
    }
}

void pool_run(Pool *pool, Task *task, void *context, int count) {
    if (pool->num_jobs < MAX_LISTED_JOBS) pool->job_sizes[pool->num_jobs++] = count;
    if (count <= 1 || pool->size == 1) {
        for (int index = 0; index < count; index++) task(context, index, 0);
        return;
    }
    unsigned seen = pool->finished.value;
    pool->task = task;
    pool->context = context;
    if (pool->resting) {
        latest_pool = pool;
        pool->resting = false;
    }
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int thread = 0; thread < pool->size; thread++) {
        uint64_t next = (uint64_t)count * thread / pool->size;
        uint64_t end = (uint64_t)count * (thread + 1) / pool->size;
        atomic_store_explicit(&pool->seats[thread].range, end << 32 | next, memory_order_release);
    }
    announce(pool, &pool->posted);
    work(pool, 0, false);
    if (changes_soon(&pool->finished, seen)) return;
    work(pool, 0, true);
    await_change(pool, 0, &pool->finished, seen);
}

void pool_rest(Pool *pool) { pool->resting = true; }

bool pool_bind(Pool *pool, int thread, const int *cpus, size_t count) {
#if defined(__linux__)
    cpu_set_t set;
    CPU_ZERO(&set);
    for (size_t i = 0; i < count; i++) CPU_SET(cpus[i], &set); /* which ignores one out of range */
    return thread > 0 && thread < pool->size &&
           !pthread_setaffinity_np(pool->seats[thread].handle, sizeof set, &set);
#else
    (void)pool, (void)thread, (void)cpus, (void)count;
    return false;
#endif
}

int pool_list_jobs(const Pool *pool, const int **sizes) {
    *sizes = pool->job_sizes;
    return pool->num_jobs;
}

void pool_forget_jobs(Pool *pool) { pool->num_jobs = 0; }

int pool_size(const Pool *pool) { return pool->size; }

Pool *pool_create(int threads) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Seat);
    Pool *pool = aligned_alloc(_Alignof(Pool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->size = threads;
    pool->owner = getpid();
    pool->resting = true;
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->posted.changed, NULL);
    pthread_cond_init(&pool->finished.changed, NULL);

    /* Threads inherit the mask, which leaves signals to the application's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        Seat *seat = &pool->seats[pool->started];
        seat->pool = pool;
        if (pthread_create(&seat->handle, &attributes, serve, seat)) break;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pool->started == threads) return pool;
    pool_destroy(pool);
    return NULL;
}

void pool_destroy(Pool *pool) {
    if (!pool) return;
    if (pool->owner == getpid()) { /* a forked child has none of the threads */
        pool->stopping = true;
        announce(pool, &pool->posted);
        for (int thread = 1; thread < pool->started; thread++)
            pthread_join(pool->seats[thread].handle, NULL);
        pthread_cond_destroy(&pool->posted.changed);
        pthread_cond_destroy(&pool->finished.changed);
        pthread_mutex_destroy(&pool->mutex);
    }
    free(pool);
}
