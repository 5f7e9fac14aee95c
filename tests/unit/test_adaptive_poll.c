/* How long an idle reactor polls. Time is simulated, and a tick is a nanosecond. */
#include "tests/unit/support/unit.h"

#include "base/adaptive_poll.h"
#include "base/clock.h"

#define US NS_PER_US
#define GAPS 1000
/* A slow host: a gap that ends in a sleep looks longer than polling is ever worth. */
#define WAKING_NS (50 * US)

struct outcome {
    uint64_t polled_ns, sleeps;
};

static struct outcome live_through(struct adaptive_poll *polling, const uint64_t *gaps,
                                   size_t kinds)
{
    struct outcome outcome = {0};

    for (unsigned i = 0; i < GAPS; i++) {
        uint64_t gap = gaps[i % kinds];
        bool sleeps = gap > polling->window;

        outcome.polled_ns += MIN(gap, polling->window);
        outcome.sleeps += sleeps;
        adaptive_poll_learn(polling, gap + (sleeps ? WAKING_NS : 0));
    }
    return outcome;
}

#define LIVE_THROUGH(polling, ...)                                                                 \
    live_through(polling, (uint64_t[]){__VA_ARGS__}, ARRAY_SIZE(((uint64_t[]){__VA_ARGS__})))

static void a_light_load_costs_a_microsecond_of_polling_a_gap(void **state)
{
    for (uint64_t gap = 40 * US; gap < NS_PER_S; gap *= 3) {
        struct adaptive_poll polling;

        adaptive_poll_init(&polling);
        assert_in_range(LIVE_THROUGH(&polling, gap).polled_ns, 0, GAPS * US);
    }
}

static void short_gaps_are_found_although_sleeping_hides_them(void **state)
{
    for (uint64_t gap = 100; gap < ADAPTIVE_POLL_WORTH_NS; gap *= 2) {
        struct adaptive_poll polling;

        adaptive_poll_init(&polling);
        LIVE_THROUGH(&polling, NS_PER_MS);
        assert_in_range(LIVE_THROUGH(&polling, gap).sleeps, 1, ADAPTIVE_POLL_TRIAL_SLEEPS);
        assert_int_equal(LIVE_THROUGH(&polling, gap).sleeps, 0);
    }
}

static void bursts_are_polled_but_not_the_pauses_between_them(void **state)
{
    const uint64_t bursts[] = {US, US, US, US, 5 * NS_PER_MS};
    struct adaptive_poll polling;

    adaptive_poll_init(&polling);
    live_through(&polling, bursts, ARRAY_SIZE(bursts));

    struct outcome outcome = live_through(&polling, bursts, ARRAY_SIZE(bursts));
    assert_int_equal(outcome.sleeps, GAPS / 5);
    assert_in_range(outcome.polled_ns, 0, GAPS / 5 * (4 * US + ADAPTIVE_POLL_WORTH_NS));
}

static void a_heavy_load_rides_out_a_hiccup_and_polling_ends_with_it(void **state)
{
    struct adaptive_poll polling;

    adaptive_poll_init(&polling);
    LIVE_THROUGH(&polling, US);
    assert_true(polling.window >= 500 * US);
    assert_in_range(LIVE_THROUGH(&polling, 2 * NS_PER_MS).polled_ns, 0, 5 * NS_PER_MS);
    assert_in_range(LIVE_THROUGH(&polling, 2 * NS_PER_MS).polled_ns, 0, (GAPS + 32) * US);
}

static void polling_costs_no_more_than_it_is_worth_whatever_the_gaps(void **state)
{
    uint64_t seed = 1, gaps[GAPS];

    for (uint64_t longest = US; longest < NS_PER_S; longest *= 2) {
        struct adaptive_poll polling;

        for (unsigned i = 0; i < GAPS; i++)
            gaps[i] = random_below(&seed, longest >> random_below(&seed, 8));
        adaptive_poll_init(&polling);

        struct outcome outcome = live_through(&polling, gaps, GAPS);
        assert_in_range(outcome.polled_ns, 0,
                        (GAPS - outcome.sleeps) * ADAPTIVE_POLL_WORTH_NS + outcome.sleeps * 2 * US);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_light_load_costs_a_microsecond_of_polling_a_gap),
        cmocka_unit_test(short_gaps_are_found_although_sleeping_hides_them),
        cmocka_unit_test(bursts_are_polled_but_not_the_pauses_between_them),
        cmocka_unit_test(a_heavy_load_rides_out_a_hiccup_and_polling_ends_with_it),
        cmocka_unit_test(polling_costs_no_more_than_it_is_worth_whatever_the_gaps),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
