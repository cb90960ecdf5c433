/* What the two halves of attention share: attending.c makes tasks, and reading.c runs one. */
#pragma once

#include <stdatomic.h>

#include "run.h"

enum { TASK_ROWS = 96 }; /* query rows that share one pass over a KV head */

/* A sequence of the step, in one cache. Its query rows go token by token, then head by head. */
typedef struct {
    const int32_t *block_ids;
    int first_token, past, length;
} Member;

/* Query rows of one KV head, from a member and on through those that follow it. */
typedef struct {
    const Member *member;
    int kv_head, first_row, rows, first_span, spans;
    /* When divided, each span is a task of its own, and whichever ends last merges them. */
    bool is_divided;
    int span;
    size_t first_partial;
    atomic_int unfinished; /* counted in the first span's task */
} AttentionTask;

typedef struct {
    const Run *run;
    const Cache *cache;
    size_t block_bytes;
    Heads queries;
    int padded, group_size;
    size_t thread_bytes;
    Member *members; /* sorted by their blocks, so that those with a common prefix are adjacent */
    int num_members, write_parts;
    AttentionTask *tasks;
    size_t num_tasks;
    float *split_partials;
} Attention;

static inline int member_rows(const Attention *a, const Member *member) {
    return (member->length - member->past) * a->group_size;
}

static inline Page *page_at(const Attention *a, const Member *member, int kv_head, int block) {
    uint8_t *pool = a->run->step->pools[cache_kind(a->cache)].data;
    return (Page *)(pool + member->block_ids[block] * a->block_bytes + a->cache->offset +
                    kv_head * page_bytes(a->padded, a->cache->element_bytes));
}

Task attend; /* of an Attention */
