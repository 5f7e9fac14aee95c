/*
 * A set of a cluster's parts. One thread may add to a set while others read it: they see each part
 * either in it or not, and what was written before a part was added.
 */
#pragma once

#include "base/util.h"

#define LVOL_PARTS 256

struct lvol_parts {
    uint64_t words[LVOL_PARTS / 64];
};

/* Returns the parts from `first` up to, but not including, `end`. */
static inline struct lvol_parts lvol_parts_range(unsigned first, unsigned end)
{
    struct lvol_parts range = {0};

    for (unsigned at = first; at < end; at = align_down(at, 64) + 64)
        range.words[at / 64] = UINT64_MAX >> (64 - MIN(end - at, 64)) << at % 64;
    return range;
}

static inline bool lvol_parts_has(const struct lvol_parts *set, unsigned part)
{
    return load_acquire(&set->words[part / 64]) >> part % 64 & 1;
}

/*
 * Returns where the run that starts at `first` ends, at `end` at the latest, and sets whether it is
 * in the set.
 */
static inline unsigned lvol_parts_run(const struct lvol_parts *set, unsigned first, unsigned end,
                                      bool *inside)
{
    uint64_t word = load_acquire(&set->words[first / 64]);
    unsigned at = align_down(first, 64);

    *inside = word >> first % 64 & 1;
    word = (*inside ? ~word : word) >> first % 64 << first % 64;
    while (!word && (at += 64) < end) {
        word = load_acquire(&set->words[at / 64]);
        word = *inside ? ~word : word;
    }
    return word ? MIN(at + __builtin_ctzll(word), end) : end;
}

/* Moves `first` on to the next run of the set, and returns where that ends, or 0. */
static inline unsigned lvol_parts_next(const struct lvol_parts *set, unsigned *first)
{
    for (bool inside; *first < LVOL_PARTS;) {
        unsigned end = lvol_parts_run(set, *first, LVOL_PARTS, &inside);

        if (inside)
            return end;
        *first = end;
    }
    return 0;
}

#define lvol_parts_foreach_run(set, first, end)                                                    \
    for (unsigned(first) = 0, (end); ((end) = lvol_parts_next(set, &(first))); (first) = (end))

static inline void lvol_parts_add(struct lvol_parts *set, const struct lvol_parts *more)
{
    for (unsigned i = 0; i < ARRAY_SIZE(set->words); i++)
        store_release(&set->words[i], set->words[i] | more->words[i]);
}

static inline struct lvol_parts lvol_parts_without(struct lvol_parts set,
                                                   const struct lvol_parts *other)
{
    for (unsigned i = 0; i < ARRAY_SIZE(set.words); i++)
        set.words[i] &= ~load_acquire(&other->words[i]);
    return set;
}

static inline bool lvol_parts_meet(const struct lvol_parts *one, const struct lvol_parts *other)
{
    uint64_t common = 0;

    for (unsigned i = 0; i < ARRAY_SIZE(one->words); i++)
        common |= one->words[i] & other->words[i];
    return common;
}

static inline bool lvol_parts_is_empty(struct lvol_parts set)
{
    return !(set.words[0] | set.words[1] | set.words[2] | set.words[3]);
}

static inline unsigned lvol_parts_count(const struct lvol_parts *set)
{
    unsigned count = 0;

    for (unsigned i = 0; i < ARRAY_SIZE(set->words); i++)
        count += __builtin_popcountll(load_relaxed(&set->words[i]));
    return count;
}
