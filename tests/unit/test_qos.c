/* Rate limits, on a fake clock whose tick is a nanosecond. */
#include "tests/unit/support/unit.h"

#include <stdio.h>

#include "base/clock.h"
#include "bdev/backends/memory.h"
#include "bdev/core/qos.h"
#include "bdev/layers/split.h"

#define DEPTH_MAX 128
#define assert_near(value, expected, slack)                                                        \
    assert_in_range(value, (expected)-MIN(expected, slack), (expected) + (slack))

/* Keeps `depth` requests in flight, like a guest. */
struct load {
    struct bdev *bdev;
    enum bdev_op op;
    uint64_t bytes;
    unsigned depth;

    bool stopping, paused;
    unsigned in_flight;
    uint64_t ended, last_end, max_gap;
    struct load_io {
        struct bdev_io io;
        struct load *load;
    } ios[DEPTH_MAX];
};

static void load_submit(struct load_io *request);

static void load_done(struct bdev_io *io)
{
    struct load_io *request = container_of(io, struct load_io, io);
    struct load *load = request->load;

    assert_int_equal(io->status, 0);
    if (load->ended++)
        load->max_gap = MAX(load->max_gap, fake_now - load->last_end);
    load->last_end = fake_now;
    load->in_flight--;
    if (!load->stopping && !load->paused)
        load_submit(request);
}

static void load_submit(struct load_io *request)
{
    struct load *load = request->load;

    request->io = (struct bdev_io){
        .op = load->op, .length = load->bytes, .done = load_done, .unthrottle = &load->stopping};
    load->in_flight++;
    bdev_submit(load->bdev, &request->io);
}

static void load_start(struct load *load)
{
    reactor_update_now(reactor_self);
    load->paused = load->stopping = false;
    for (unsigned i = 0; i < load->depth; i++) {
        load->ios[i].load = load;
        load_submit(&load->ios[i]);
    }
}

/* Time stands still meanwhile, so this also shows that no limit holds up a stop. */
static void load_stop(struct load *load)
{
    load->stopping = true;
    bdev_qos_unthrottle();
    reactor_turn(reactor_self);
    assert_int_equal(load->in_flight, 0);
}

/* A turn with work takes `turn_ns`. With none, the reactor sleeps until its next timer. */
static void run_for(uint64_t ns, uint64_t turn_ns)
{
    uint64_t end = fake_now + ns;

    while (fake_now < end) {
        bool worked = reactor_turn(reactor_self);

        fake_now = MIN(end, MAX(fake_now + turn_ns, worked ? 0 : reactor_self->timers.earliest));
    }
}

static void run(uint64_t ns)
{
    run_for(ns, 700);
}

static struct bdev *disk(struct qos_settings settings, struct qos_group *group)
{
    static unsigned made;
    struct error error;
    struct bdev *bdev;
    char name[24];

    snprintf(name, sizeof(name), "disk%u", made++);
    assert_int_equal(
        bdev_null_create(&(struct bdev_memory_options){name, NULL, BIT(22), 512}, &bdev, &error),
        0);
    bdev_qos_set(bdev, &settings, group);
    return bdev;
}

static const struct qos_settings unlimited;

static struct qos_settings limit(enum qos_limit which, uint64_t per_second)
{
    struct qos_settings settings = {0};

    settings.per_second[which] = per_second;
    return settings;
}

static struct qos_group *group_with(struct qos_settings settings)
{
    struct error error;
    struct qos_group *group = qos_group_create("group", &error);

    qos_group_set(group, &settings);
    return group;
}

static void any_rate_is_met_exactly(void **state)
{
    static const uint64_t rates[] = {1, 3, 7, 100, 999, 25000, 33333, 499999};

    for (size_t i = 0; i < 2 * ARRAY_SIZE(rates); i++) {
        uint64_t rate = rates[i / 2], seconds = rate < 1000 ? 100 : 1;
        struct load load = {disk(limit(QOS_IOPS, rate), NULL), BDEV_READ, 4096, i % 2 ? 32 : 1};

        load_start(&load);
        run(seconds * NS_PER_S);
        assert_near(load.ended, rate * seconds, 1 + rate / 10000);
        /* Evenly: no gap is much longer than one request's share, or than a quantum. */
        assert_true(load.max_gap <= MAX(NS_PER_S / rate, 50 * NS_PER_US) + 2000);
        load_stop(&load);
    }
}

static void bandwidth_is_met_with_requests_of_any_size(void **state)
{
    static const uint64_t sizes[] = {512, 4096, 12288, MIB, 64 * MIB};

    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        struct load load = {disk(limit(QOS_BYTES, 3 * MIB), NULL), BDEV_WRITE, sizes[i], 4};
        uint64_t seconds = sizes[i] > MIB ? 100 : 10;

        load_start(&load);
        run(seconds * NS_PER_S);
        assert_near(load.ended * sizes[i], seconds * 3 * MIB, sizes[i] + 4096);
        load_stop(&load);
    }
}

static void a_limit_near_or_out_of_reach_does_no_harm(void **state)
{
    struct load load = {disk(unlimited, NULL), BDEV_READ, 4096, 1};

    load_start(&load);
    run_for(NS_PER_S, 10000);
    assert_int_equal(load.ended, 100000);
    for (uint64_t rate = 95000; rate <= QOS_IOPS_MAX; rate = rate < 100000 ? 100001 : rate * 99) {
        struct qos_settings settings = limit(QOS_IOPS, rate);

        bdev_qos_set(load.bdev, &settings, NULL);
        load.ended = 0;
        run_for(NS_PER_S, 10000);
        assert_near(load.ended, MIN(rate, 100000), 10);
    }
    load_stop(&load);
}

static void one_direction_does_not_hold_up_the_other(void **state)
{
    struct qos_settings settings = {.per_second = {[QOS_IOPS] = 1000, [QOS_WRITE_IOPS] = 100}};
    struct bdev *bdev = disk(settings, NULL);
    struct load writes = {bdev, BDEV_WRITE, 4096, 64}, reads = {bdev, BDEV_READ, 4096, 1};

    load_start(&writes);
    load_start(&reads);
    run(10 * NS_PER_S);
    assert_near(writes.ended, 1000, 2);
    assert_near(reads.ended, 9000, 2);
    load_stop(&writes);
    load_stop(&reads);
}

static unsigned next_in_order;

static void check_order(struct bdev_io *io)
{
    assert_int_equal(io->length / 512, ++next_in_order);
}

static void waiting_requests_keep_their_order(void **state)
{
    static const uint8_t ops[] = {BDEV_READ, BDEV_WRITE, BDEV_DISCARD, BDEV_WRITE_ZEROES};
    struct qos_settings settings = {.per_second = {[QOS_IOPS] = 100, [QOS_BYTES] = MIB}};
    struct bdev *bdev = disk(settings, NULL);
    struct bdev_io ios[100];
    uint64_t seed = 1;

    for (unsigned i = 0; i < ARRAY_SIZE(ios); i++) {
        ios[i] = (struct bdev_io){
            .op = ops[random_below(&seed, 4)], .length = (i + 1) * 512, .done = check_order};
        bdev_submit(bdev, &ios[i]);
        run(random_below(&seed, 12 * NS_PER_MS));
        settings.per_second[QOS_IOPS] += i % 20 == 0;
        bdev_qos_set(bdev, &settings, NULL);
    }
    run(10 * NS_PER_S);
    assert_int_equal(next_in_order, ARRAY_SIZE(ios));
}

static uint64_t ended_in_ten_seconds(struct qos_settings settings, enum bdev_op op, uint64_t bytes)
{
    struct load load = {disk(settings, NULL), op, bytes, 8};

    load_start(&load);
    run(10 * NS_PER_S - NS_PER_MS);
    uint64_t ended = load.ended;
    load_stop(&load);
    return ended;
}

static void discard_and_zeroes_count_as_writes(void **state)
{
    for (int op = BDEV_DISCARD; op <= BDEV_WRITE_ZEROES; op++) {
        assert_int_equal(ended_in_ten_seconds(limit(QOS_IOPS, 10), op, 512), 100);
        assert_int_equal(ended_in_ten_seconds(limit(QOS_WRITE_IOPS, 10), op, 512), 100);
        assert_int_equal(ended_in_ten_seconds(limit(QOS_WRITE_BYTES, MIB), op, MIB / 2), 20);
    }
    for (int op = BDEV_DISCARD; op <= BDEV_WRITE_ZEROES; op++)
        assert_int_equal(ended_in_ten_seconds(limit(QOS_BYTES, MIB), op, GIB), 10);
}

static void zeros_that_are_written_are_charged_in_full(void **state)
{
    struct qos_settings settings = limit(QOS_BYTES, MIB);
    struct load load = {NULL, BDEV_WRITE_ZEROES, 5 * MIB, 1};
    struct error error;

    assert_int_equal(bdev_malloc_create(&(struct bdev_memory_options){"ram", NULL, BIT(14), 512},
                                        &load.bdev, &error),
                     0);
    bdev_qos_set(load.bdev, &settings, NULL);
    load_start(&load);
    run(19 * NS_PER_S);
    assert_int_equal(load.ended, 4);
    load.stopping = true;
    run(10 * NS_PER_S);
    load_stop(&load);
}

static void flushes_and_our_own_io_are_free(void **state)
{
    struct load load = {disk(limit(QOS_IOPS, 1), NULL), BDEV_WRITE, 4096, 8};
    struct load flushes = {load.bdev, BDEV_FLUSH, 0, 1};

    load_start(&load);
    load_start(&flushes);
    run_for(10 * NS_PER_MS, NS_PER_MS);
    assert_int_equal(flushes.ended, 10);
    assert_int_equal(bdev_io_wait(load.bdev, BDEV_WRITE_ZEROES, 0, 0, 512, NULL), 0);
    assert_int_equal(load.ended, 1);
    load_stop(&flushes);
    load_stop(&load);
}

static void a_burst_is_spent_once_and_saved_up_again(void **state)
{
    struct qos_settings settings = {.per_second[QOS_IOPS] = 100, .burst_ops = 500};
    struct load load = {disk(settings, NULL), BDEV_READ, 4096, 1};

    load_start(&load);
    run(NS_PER_MS);
    assert_near(load.ended, 500, 1);
    /* A change of the limit gives no new burst. */
    settings.per_second[QOS_IOPS] = 200;
    bdev_qos_set(load.bdev, &settings, NULL);
    run(NS_PER_S);
    assert_near(load.ended, 700, 2);

    for (uint64_t idle_seconds = 1; idle_seconds <= 100; idle_seconds *= 100) {
        load.paused = true;
        run(idle_seconds * NS_PER_S);
        load.ended = 0;
        load_start(&load);
        run(NS_PER_MS);
        assert_near(load.ended, MIN(200 * idle_seconds, 500), 2);
    }
    load_stop(&load);
}

static void idle_time_is_not_saved_without_a_burst(void **state)
{
    struct qos_settings settings = {.per_second = {[QOS_IOPS] = 1000, [QOS_BYTES] = QOS_BYTES_MAX}};
    struct load load = {disk(settings, NULL), BDEV_READ, 4096, 32};

    assert_int_equal(reactor_self->timers.count, 0);
    run(NS_PER_S * 86400 * 150); /* long enough for the count of bytes to wrap */
    load_start(&load);
    run(NS_PER_S);
    assert_near(load.ended, 1010, 1);
    load_stop(&load);
}

static void a_group_is_shared_fairly(void **state)
{
    struct qos_group *group = group_with(limit(QOS_IOPS, 3000));
    struct load loads[] = {{disk(unlimited, group), BDEV_READ, 4096, 128},
                           {disk(unlimited, group), BDEV_WRITE, 4096, 1},
                           {disk(limit(QOS_IOPS, 200), group), BDEV_READ, 4096, 16}};

    for (int i = 0; i < 3; i++)
        load_start(&loads[i]);
    run(10 * NS_PER_S);
    assert_near(loads[0].ended, 14000, 50);
    assert_near(loads[1].ended, 14000, 50);
    assert_near(loads[2].ended, 2000, 2);
    for (int i = 0; i < 3; i++)
        load_stop(&loads[i]);
}

static void a_group_shares_bytes_whatever_the_sizes(void **state)
{
    struct qos_group *group = group_with(limit(QOS_BYTES, 20 * MIB));
    struct load large = {disk(unlimited, group), BDEV_READ, MIB, 32};
    struct load small = {disk(unlimited, group), BDEV_READ, 4096, 1};

    load_start(&large);
    load_start(&small);
    run(10 * NS_PER_S);
    assert_near(large.ended, 100, 1);
    assert_near(small.ended * 4096, 100 * MIB, MIB);
    assert_true(small.max_gap < NS_PER_MS);
    load_stop(&large);
    load_stop(&small);
}

static void a_stop_is_paid_for_afterwards(void **state)
{
    struct bdev *base = disk(limit(QOS_IOPS, 10), NULL);
    struct qos_settings settings = limit(QOS_IOPS, 20);
    struct bdev_stats stats;
    struct error error;

    assert_int_equal(bdev_split_create(base, 2, 0, &error), 0);
    struct load stopped = {bdev_split_part(base, 0), BDEV_READ, 4096, 50};
    struct load other = {bdev_split_part(base, 1), BDEV_READ, 4096, 5};
    bdev_qos_set(stopped.bdev, &settings, NULL);
    load_start(&stopped);
    load_start(&other);
    load_stop(&stopped);
    assert_int_equal(stopped.ended, 50);
    run(4900 * NS_PER_MS);
    assert_int_equal(other.ended, 0);
    run(150 * NS_PER_MS);
    assert_int_equal(other.ended, 1);

    bdev_stats_collect(base, &stats, 0);
    assert_int_equal(stats.throttled_ops, 1);
    assert_near(stats.throttled_ticks, 5 * NS_PER_S, 10000);
    load_stop(&other);
}

static void each_of_a_thousand_changes_takes_effect(void **state)
{
    struct load load = {disk(unlimited, NULL), BDEV_READ, 4096, 16};
    uint64_t seed = 2;

    load_start(&load);
    for (int i = 0; i < 1000; i++) {
        static const uint64_t rates[] = {0, 1, 500, 20000, 300000};
        uint64_t rate = rates[random_below(&seed, ARRAY_SIZE(rates))];
        struct qos_settings settings = limit(QOS_IOPS, rate + (rate > 1 ? i : 0));

        bdev_qos_set(load.bdev, &settings, NULL);
        run_for(20000, 20000);
        load.ended = 0;
        run_for(4 * NS_PER_MS, 20000);
        assert_near(load.ended, rate ? settings.per_second[QOS_IOPS] / 250 : 16 * 200, 16);
        assert_true(rate != 1 || load.ended <= 1);
    }
    load_stop(&load);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, bdevs_setup, bdevs_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(any_rate_is_met_exactly),
        TEST(bandwidth_is_met_with_requests_of_any_size),
        TEST(a_limit_near_or_out_of_reach_does_no_harm),
        TEST(one_direction_does_not_hold_up_the_other),
        TEST(waiting_requests_keep_their_order),
        TEST(discard_and_zeroes_count_as_writes),
        TEST(zeros_that_are_written_are_charged_in_full),
        TEST(flushes_and_our_own_io_are_free),
        TEST(a_burst_is_spent_once_and_saved_up_again),
        TEST(idle_time_is_not_saved_without_a_burst),
        TEST(a_group_is_shared_fairly),
        TEST(a_group_shares_bytes_whatever_the_sizes),
        TEST(a_stop_is_paid_for_afterwards),
        TEST(each_of_a_thousand_changes_takes_effect),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
