#include "bdev/core/qos/bucket.h"

#include "base/clock.h"

#define FRACTION_BITS 48
/* A guest or a reactor that is late by up to 10 ms makes up for it, and so gets its full rate. */
#define SLACK_PER_SECOND 100
/* 50 us of rate: even pacing, yet a high limit touches the shared line for few requests. */
#define QUANTA_PER_SECOND 20000
/* No debt is this large. It is a balance that has wrapped in months of idleness. */
#define IMPOSSIBLE_DEBT (-(int64_t)BIT(56))

static unsigned __int128 earned(const struct bucket *bucket, uint64_t now)
{
    /* A reactor's `now` can be a little older than the bucket. */
    return (unsigned __int128)(MAX(now, bucket->epoch) - bucket->epoch) * bucket->per_tick;
}

static int64_t balance(const struct bucket *bucket, uint64_t earned_tokens, uint64_t spent)
{
    int64_t tokens = earned_tokens - spent;

    return tokens > bucket->depth || tokens < IMPOSSIBLE_DEBT ? bucket->depth : tokens;
}

struct bucket *bucket_new(uint64_t per_second, uint64_t burst, uint64_t min_quantum,
                          const struct bucket *old, uint64_t now)
{
    struct bucket *bucket = must_alloc(sizeof(*bucket));
    int64_t saved = burst;

    bucket->per_second = per_second;
    bucket->burst = burst;
    bucket->per_tick = (((unsigned __int128)per_second << FRACTION_BITS) + clock_hz - 1) / clock_hz;
    bucket->epoch = now;
    bucket->depth = MAX(burst, per_second / SLACK_PER_SECOND);
    bucket->quantum = MAX(min_quantum, per_second / QUANTA_PER_SECOND);
    /* A change refills nothing. Debt is dropped: at a far lower rate it could take minutes. */
    if (old) {
        saved = balance(old, earned(old, now) >> FRACTION_BITS, load_relaxed(&old->spent));
        saved = MAX(saved, 0) + (burst - MIN(burst, old->burst));
    }
    bucket->spent = -MIN(saved, (int64_t)burst);
    return bucket;
}

struct reservation bucket_reserve(struct bucket *bucket, uint64_t wanted, uint64_t now)
{
    unsigned __int128 exact = earned(bucket, now);
    uint64_t whole = exact >> FRACTION_BITS, spent = load_relaxed(&bucket->spent), tokens;
    int64_t there;

    do {
        there = balance(bucket, whole, spent);
        tokens = MAX((int64_t)bucket->quantum, MIN((int64_t)wanted, there));
    } while (!__atomic_compare_exchange_n(&bucket->spent, &spent, whole - there + tokens, true,
                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    if (there >= 0)
        return (struct reservation){tokens, now};

    unsigned __int128 missing =
        ((unsigned __int128)-there << FRACTION_BITS) - (exact & (BIT(FRACTION_BITS) - 1));
    return (struct reservation){tokens, now + (missing + bucket->per_tick - 1) / bucket->per_tick};
}
