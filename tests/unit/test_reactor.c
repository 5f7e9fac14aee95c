#include "tests/unit/support/unit.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/reactor.h"

#define DEADLINE_NS (30 * NS_PER_S)

static int start_one_reactor(void **state)
{
    struct error error;
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    return reactors_start(&cpus, false, &error);
}

static int stop_reactors(void **state)
{
    reactors_stop();
    return 0;
}

static void wait_until_asleep(void)
{
    uint64_t deadline = clock_ns() + DEADLINE_NS;

    while (!load_relaxed(&reactors[0]->sleeping)) {
        assert_true(clock_ns() < deadline);
        usleep(100);
    }
}

struct numbered {
    struct message message;
    unsigned number;
};

static unsigned in_order;

static void count_if_in_order(struct message *message)
{
    in_order += container_of(message, struct numbered, message)->number == in_order;
}

static void read_count(void *count)
{
    *(unsigned *)count = in_order;
}

static void messages_wake_a_reactor_and_keep_their_order(void **state)
{
    static struct numbered messages[1000];
    unsigned count;

    for (unsigned i = 0; i < ARRAY_SIZE(messages); i++) {
        if (i % 100 == 0)
            wait_until_asleep();
        messages[i] = (struct numbered){.message.run = count_if_in_order, .number = i};
        reactor_send(reactors[0], &messages[i].message);
    }
    reactor_call(reactors[0], read_count, &count);
    assert_int_equal(count, ARRAY_SIZE(messages));
}

struct probe {
    struct poller poller;
    struct event *to_signal;
    uint64_t not_before;
};

static unsigned signal_when_due(struct poller *poller)
{
    struct probe *probe = container_of(poller, struct probe, poller);

    if (!load_acquire(&probe->to_signal) || reactor_self->now < probe->not_before)
        return 0;
    event_signal(__atomic_exchange_n(&probe->to_signal, NULL, __ATOMIC_ACQ_REL));
    return 1;
}

static void every_signal_of_a_watched_descriptor_wakes(void **state)
{
    struct probe probe = {.poller.poll = signal_when_due};
    int fd = eventfd(0, EFD_CLOEXEC);

    assert_int_equal(reactor_watch(reactors[0], fd), 0);
    reactor_add_poller(reactors[0], POLL_HARVEST, &probe.poller);
    for (int i = 0; i < 20; i++) {
        struct event polled = {0};

        wait_until_asleep();
        store_release(&probe.to_signal, &polled);
        eventfd_write(fd, 1);
        assert_true(event_wait_for(&polled, DEADLINE_NS));
    }
    reactor_remove_poller(reactors[0], &probe.poller);
    reactor_unwatch(reactors[0], fd);
    close(fd);
}

static uint64_t sleep_until_due(struct poller *poller)
{
    uint64_t due = container_of(poller, struct probe, poller)->not_before;

    return due - MIN(due, reactor_self->now);
}

static void a_poller_bounds_the_sleep(void **state)
{
    struct event polled = {0};
    struct probe probe = {.poller = {.poll = signal_when_due, .prepare_sleep = sleep_until_due},
                          .to_signal = &polled,
                          .not_before = clock_ticks() + ticks_from_ns(50 * NS_PER_MS)};

    reactor_add_poller(reactors[0], POLL_PUBLISH, &probe.poller);
    assert_true(event_wait_for(&polled, DEADLINE_NS));
    reactor_remove_poller(reactors[0], &probe.poller);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_wake_a_reactor_and_keep_their_order),
        cmocka_unit_test(every_signal_of_a_watched_descriptor_wakes),
        cmocka_unit_test(a_poller_bounds_the_sleep),
    };

    return cmocka_run_group_tests(tests, start_one_reactor, stop_reactors);
}
