/* A persistent pool of threads that share the tasks of one job at a time. */
#pragma once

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

/* No job follows soon: the threads sleep now, and leave their cores to others. */
void pool_rest(Pool *pool);
