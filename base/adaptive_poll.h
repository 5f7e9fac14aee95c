/*
 * How long a reactor that has run out of work polls before it sleeps. It is chosen from the recent
 * gaps between work. One thread uses it.
 *
 * Catching work by polling spares a sleep and a wake-up, which is taken to be worth
 * ADAPTIVE_POLL_WORTH_NS of polling. Each of a few windows has a score: what it would have gained
 * on the recent gaps, less the time that it would have polled. The longest window that scores
 * nearly as well as the best is used, and none if all lose.
 *
 * For example, with a worth of 32 us, take nine gaps of 2 us and then one of 5 ms, over and over.
 * A window of 4 us scores 9 * 30 - 4 = 266, one of 32 us 238, and one of 64 us 206. The first two
 * are within an eighth of the best, so the reactor polls for 32 us. If all gaps are 500 us, every
 * window loses, and it sleeps at once.
 *
 * A gap that ends in a sleep looks longer than it was, by the time that waking takes. So now and
 * then a gap is polled for the whole worth, and so are those after it while that catches work.
 */
#pragma once

#include "base/util.h"

#define ADAPTIVE_POLL_WORTH_NS 32000
#define ADAPTIVE_POLL_WINDOWS 8 /* from an eighth of the worth, each twice the one before */
#define ADAPTIVE_POLL_TRIAL_SLEEPS 32

struct adaptive_poll {
    uint64_t window; /* ticks to poll in the next gap */
    uint64_t worth;  /* ticks */
    int64_t scores[ADAPTIVE_POLL_WINDOWS];
    unsigned sleeps; /* since the last trial */
};

/* Starts with a window of 0, so the reactor sleeps at once until it has learnt otherwise. */
void adaptive_poll_init(struct adaptive_poll *polling);
/* Records that work came after an idle gap of so many ticks, and sets the next window. */
void adaptive_poll_learn(struct adaptive_poll *polling, uint64_t gap);
