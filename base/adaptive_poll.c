#include "base/adaptive_poll.h"

#include "base/clock.h"

/* A score loses this part of itself with each gap, so it reflects the last few dozen. */
#define DECAY 32

void adaptive_poll_init(struct adaptive_poll *polling)
{
    *polling = (struct adaptive_poll){.worth = ticks_from_ns(ADAPTIVE_POLL_WORTH_NS)};
}

static uint64_t window_of(const struct adaptive_poll *polling, unsigned index)
{
    return (polling->worth << index) / 8;
}

static uint64_t choose(const struct adaptive_poll *polling, int64_t best)
{
    unsigned index = ADAPTIVE_POLL_WINDOWS - 1;

    if (best <= 0)
        return 0;
    while (polling->scores[index] < best - best / 8)
        index--;
    return window_of(polling, index);
}

void adaptive_poll_learn(struct adaptive_poll *polling, uint64_t gap)
{
    bool caught = gap <= polling->window;
    int64_t best = 0;

    for (unsigned i = 0; i < ADAPTIVE_POLL_WINDOWS; i++) {
        uint64_t window = window_of(polling, i);
        int64_t gain = gap <= window ? (int64_t)(polling->worth - gap) : -(int64_t)window;

        polling->scores[i] += gain - polling->scores[i] / DECAY;
        best = MAX(best, polling->scores[i]);
    }
    polling->window = choose(polling, best);

    bool is_trial = caught ? gap < polling->worth && !best
                           : ++polling->sleeps % ADAPTIVE_POLL_TRIAL_SLEEPS == 0;
    if (is_trial)
        polling->window = MAX(polling->window, polling->worth);
}
