/* A persistent pool of threads that share the tasks of one job at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct Pool Pool;

/* `thread` is below pool_size, and no two running tasks have the same. */
typedef void Task(void *context, int task, int thread);

enum { MAX_THREADS = 1024 };

/* The caller counts as one of the threads. NULL if they cannot be started. */
Pool *pool_create(int threads);
void pool_destroy(Pool *pool);
int pool_size(const Pool *pool);

/* Returns when every task is done. One thread calls it at a time. */
void pool_run(Pool *pool, Task *task, void *context, int count);

/* A step has ended. One thread sleeps now, and leaves its core to the rest of the program. The
 * others stay awake for a while, unless another pool starts a job, since waking many is slow. */
void pool_rest(Pool *pool);

/* Keeps a thread other than the caller on those CPUs. False if the system refuses. */
bool pool_bind(Pool *pool, int thread, const int *cpus, size_t count);

/* The number of tasks in each job since `pool_forget_jobs`, for the first MAX_LISTED_JOBS. */
enum { MAX_LISTED_JOBS = 4096 };
int pool_list_jobs(const Pool *pool, const int **sizes);
void pool_forget_jobs(Pool *pool);
