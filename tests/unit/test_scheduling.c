/* How a reactor shares its turns among queues, and how queues are shared among reactors. */
#include "tests/unit/support/unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numa.h"
#include "bdev/backends/memory.h"
#include "vhost/ring/life_cycle.h"
#include "vhost/ring/placement.h"
#include "vhost/ring/poller.h"

#define ENTRIES 1024

/* A guest whose requests are one buffer each, and a device that ends them at once. */
struct guest {
    struct vring_desc descriptors[ENTRIES];
    struct {
        uint16_t flags, index, ring[ENTRIES];
    } available;
    struct {
        uint16_t flags, index;
        struct vring_used_elem ring[ENTRIES];
    } used;
    struct guest_memory memory;
    struct vhost_queue *queue;
    uint64_t served;
};

static uint64_t bytes_this_turn;

static void execute(struct vhost_request *request)
{
    container_of(request->queue->direct_memory, struct guest, memory)->served++;
    bytes_this_turn += request->in_bytes;
    vhost_request_end(request, 0);
}

static struct guest *guest_start(uint32_t request_bytes)
{
    static const struct queue_handler handler = {sizeof(struct vhost_request), execute};
    static const struct coalescing coalescing;
    struct guest *guest = must_alloc(sizeof(*guest));
    struct error error;

    guest->memory = (struct guest_memory){1, {{.size = GIB, (char *)guest}}};
    for (unsigned i = 0; i < ENTRIES; i++) {
        guest->descriptors[i] = (struct vring_desc){0, request_bytes, VRING_DESC_F_WRITE};
        guest->available.ring[i] = i;
    }
    guest->queue = vhost_queue_start(
        &(struct queue_setup){.ring = {.memory = &guest->memory,
                                       .size = ENTRIES,
                                       .driver_area = offsetof(struct guest, available),
                                       .device_area = offsetof(struct guest, used)},
                              .handler = &handler,
                              .coalescing = &coalescing,
                              .kick_fd = -1,
                              .call_fd = -1},
        reactor_self, &error);
    assert_non_null(guest->queue);
    return guest;
}

static void guest_stop(struct guest *guest)
{
    vhost_queue_begin_stop(guest->queue);
    vhost_queue_finish_stop(guest->queue);
    free(guest);
}

static void fill_to(struct guest *guest, unsigned depth)
{
    guest->available.index = guest->used.index + depth;
}

static void turn(void)
{
    bytes_this_turn = 0;
    fake_now += NS_PER_US;
    reactor_turn(reactor_self);
}

static void deep_queues_leave_turns_for_a_shallow_one(void **state)
{
    struct guest *deep[] = {guest_start(4096), guest_start(4096), guest_start(4096)};
    struct guest *shallow = guest_start(4096);

    /* A deep queue fills a turn, so three turns are a round, in which each queue is served once. */
    for (int i = 0; i < 3 * 500; i++) {
        for (int j = 0; j < 3; j++)
            fill_to(deep[j], ENTRIES);
        fill_to(shallow, 1);
        turn();
    }
    assert_true(shallow->served >= 500);
    for (int j = 0; j < 3; j++)
        assert_int_equal(deep[j]->served, 500 * 32);
    for (int j = 0; j < 3; j++)
        guest_stop(deep[j]);
    guest_stop(shallow);
}

static void huge_requests_get_no_more_bytes_than_small_ones(void **state)
{
    struct guest *huge = guest_start(8 * MIB), *small = guest_start(4096);

    for (int i = 0; i < 10000; i++) {
        fill_to(huge, ENTRIES);
        fill_to(small, 64);
        turn();
        /* A queue's first batch has not been weighed yet, and fills one of the first two turns. */
        assert_true(i < 2 || bytes_this_turn <= 8 * MIB + 32 * 4096);
    }
    assert_int_equal(small->served, (10000 - 1) * 32);
    assert_in_range(huge->served * 8 * MIB, small->served * 4096 - 8 * MIB,
                    small->served * 4096 + 8 * MIB);
    guest_stop(huge);
    guest_stop(small);
}

static void quiet_queues_are_seldom_polled_but_never_missed(void **state)
{
    struct guest *busy = guest_start(4096), *quiet[100];
    unsigned waits = 0;

    for (int i = 0; i < 100; i++)
        quiet[i] = guest_start(4096);
    for (int i = 0; i < 5000; i++) {
        fill_to(busy, 1);
        turn();
    }
    for (int i = 0; i < 100; i++) {
        unsigned turns = 0;

        fill_to(quiet[i], 1);
        for (; !quiet[i]->served; turns++) {
            assert_true(turns <= 30);
            fill_to(busy, 1);
            turn();
        }
        waits += turns;
    }
    assert_int_equal(busy->served, 5000 + waits);
    assert_true(waits > 100 * 10);
    for (int i = 0; i < 100; i++)
        guest_stop(quiet[i]);
    guest_stop(busy);
}

static unsigned take_interrupts(struct guest *const *guests, unsigned count)
{
    unsigned sum = 0;

    for (unsigned i = 0; i < count; i++) {
        eventfd_t raised = 0;

        eventfd_read(guests[i]->queue->interrupt.fd, &raised);
        sum += raised;
    }
    return sum;
}

static void interrupts_wait_only_for_a_round_that_is_under_way(void **state)
{
    struct guest *guests[4];

    for (int i = 0; i < 4; i++) {
        guests[i] = guest_start(4096);
        vhost_queue_set_call_fd(guests[i]->queue, eventfd(0, EFD_NONBLOCK));
    }
    take_interrupts(guests, 4);
    for (int i = 0; i < 4; i++) {
        fill_to(guests[i], 1);
        turn();
        assert_int_equal(take_interrupts(&guests[i], 1), 1);
    }

    /* Each of these fills a turn. */
    for (int i = 0; i < 4; i++)
        fill_to(guests[i], 32);
    for (int i = 0; i < 4; i++) {
        turn();
        assert_int_equal(take_interrupts(guests, 4), i < 3 ? 0 : 4);
    }

    for (int i = 0; i < 4; i++)
        fill_to(guests[i], 32);
    turn();
    fake_now += 100 * NS_PER_US;
    turn();
    assert_int_equal(take_interrupts(guests, 4), 2);

    /* A queue that stops has had its interrupt, so its descriptor may be closed. */
    for (int i = 0; i < 4; i++)
        turn();
    take_interrupts(guests, 4);
    fill_to(guests[0], 32);
    turn();
    for (int i = 0; i < 4; i++) {
        int fd = guests[i]->queue->interrupt.fd;
        eventfd_t raised;

        guest_stop(guests[i]);
        assert_int_equal(eventfd_read(fd, &raised) == 0, i == 0);
        close(fd);
    }
}

static void note_end(struct bdev_io *io)
{
    io->done = NULL;
}

static void a_ram_disk_s_long_copies_give_way_once_and_its_poller_leaves(void **state)
{
    struct bdev_io long_one = {.op = BDEV_DISCARD, .length = 32 * KIB, .done = note_end};
    struct error error;
    struct bdev *bdev;

    assert_int_equal(
        bdev_malloc_create(&(struct bdev_memory_options){"ram", NULL, 128, 512}, &bdev, &error), 0);

    const struct poller *others = reactor_self->pollers[POLL_DEVICE];
    bdev_submit(bdev, &long_one);
    for (int i = 0; i < 2; i++) {
        struct bdev_io short_one = {.op = BDEV_DISCARD, .length = 4 * KIB, .done = note_end};

        assert_non_null(long_one.done);
        bdev_submit(bdev, &short_one);
        assert_non_null(reactor_self->pollers[POLL_DEVICE]);
        turn();
        assert_null(short_one.done);
    }
    assert_null(long_one.done);
    assert_null(others);
    assert_null(reactor_self->pollers[POLL_DEVICE]);
}

static void ram_disks_take_turns_at_one_long_copy_and_keep_up_with_short_ones(void **state)
{
    struct bdev_io deep[8], lone, short_ones[16];
    const struct bdev_io model = {.op = BDEV_DISCARD, .length = 32 * KIB, .done = note_end};
    struct bdev *disks[2];
    struct error error;

    for (int i = 0; i < 2; i++)
        assert_int_equal(
            bdev_malloc_create(&(struct bdev_memory_options){i ? "one" : "two", NULL, 128, 512},
                               &disks[i], &error),
            0);
    for (size_t i = 0; i < ARRAY_SIZE(deep); i++) {
        deep[i] = model;
        bdev_submit(disks[0], &deep[i]);
    }
    lone = model;
    bdev_submit(disks[1], &lone);
    turn();
    assert_true(!deep[0].done && deep[1].done && lone.done);
    turn();
    assert_true(deep[1].done && !lone.done);

    for (size_t i = 0; i < ARRAY_SIZE(short_ones); i++) {
        short_ones[i] = model;
        short_ones[i].length = 8 * KIB;
        bdev_submit(disks[1], &short_ones[i]);
    }
    turn();
    turn();
    assert_true(!deep[4].done && deep[5].done);
    for (int i = 0; i < 3; i++)
        turn();
    assert_null(deep[7].done);
    assert_null(reactor_self->pollers[POLL_DEVICE]);
}

static uint64_t last_fired;

struct alarm {
    struct timer timer;
    uint64_t due;
};

static void check_alarm(struct timer *timer)
{
    struct alarm *alarm = container_of(timer, struct alarm, timer);

    assert_in_range(fake_now, alarm->due, alarm->due + NS_PER_US);
    assert_true(alarm->due >= last_fired);
    last_fired = alarm->due;
    alarm->due = 0;
}

static void timers_fire_once_and_in_order(void **state)
{
    struct alarm alarms[200] = {0};
    uint64_t seed = 1;

    for (int i = 0; i < 20000; i++) {
        struct alarm *alarm = &alarms[random_below(&seed, ARRAY_SIZE(alarms))];

        alarm->timer.fire = check_alarm;
        alarm->due = i % 5 ? fake_now + 1 + random_below(&seed, 300 * NS_PER_US) : 0;
        if (alarm->due)
            timer_set(&alarm->timer, alarm->due);
        else
            timer_cancel(&alarm->timer);
        turn();
    }
    for (int i = 0; i < 301; i++)
        turn();
    for (size_t i = 0; i < ARRAY_SIZE(alarms); i++)
        assert_int_equal(alarms[i].due, 0);
    assert_int_equal(reactor_self->timers.earliest, UINT64_MAX);
}

static void the_balancer_makes_the_move_that_helps_most(void **state)
{
    struct queue_load queues[] = {{0, 7, 100}, {0, 7, 450}, {0, 7, 450}, {1, 7, 10}};
    struct queue_move move;

    assert_true(placement_find_move((double[]){1, 0.4, 0}, 3, queues, 4, &move));
    assert_int_equal(move.queue, 1);
    assert_int_equal(move.reactor, 2);

    queues[1].allowed = 0;
    queues[2].allowed = 3;
    assert_true(placement_find_move((double[]){1, 0.4, 0}, 3, queues, 4, &move));
    assert_int_equal(move.queue, 2);
    assert_int_equal(move.reactor, 1);
}

static void the_balancer_leaves_well_alone(void **state)
{
    const struct queue_load two[] = {{0, 3, 100}, {0, 3, 100}}, one[] = {{0, 3, 100}, {0, 3, 0}};
    struct queue_move move;

    assert_false(placement_find_move((double[]){0.5, 0}, 2, two, 2, &move));
    assert_false(placement_find_move((double[]){1, 0.6}, 2, two, 2, &move));
    assert_false(placement_find_move((double[]){1, 0}, 2, one, 2, &move));
}

static void queues_go_near_their_drive(void **state)
{
    struct reactor others[] = {{.index = 1, .numa_nodes = BIT(1)},
                               {.index = 2, .numa_nodes = BIT(1)}};
    struct error error;

    reactors[0]->numa_nodes = BIT(0);
    reactors[reactor_count++] = &others[0];
    reactors[reactor_count++] = &others[1];
    assert_int_equal(placement_near(7, BIT(1)), 6);
    assert_int_equal(placement_near(7, 0), 7);
    assert_int_equal(placement_near(1, BIT(1)), 1);

    assert_int_equal(placement_reserve(placement_choose(6), &error), 0);
    assert_ptr_equal(placement_choose(6), &others[1]);
    placement_release(&others[0]);
    reactor_count = 1;
}

static void a_drive_has_the_node_of_its_bus(void **state)
{
    char bus[] = "/tmp/ringway-XXXXXX", drive[64], attribute[64];

    assert_non_null(mkdtemp(bus));
    snprintf(drive, sizeof(drive), "%s/nvme0n1", bus);
    snprintf(attribute, sizeof(attribute), "%s/numa_node", bus);
    assert_int_equal(mkdir(drive, 0700), 0);
    assert_int_equal(numa_nodes_of_device(drive), 0);
    for (int node = -1; node <= 3; node += 4) {
        FILE *file = fopen(attribute, "w");

        fprintf(file, "%d\n", node);
        fclose(file);
        assert_int_equal(numa_nodes_of_device(drive), node < 0 ? 0 : BIT(node));
    }
    unlink(attribute);
    rmdir(drive);
    rmdir(bus);
}

static int setup(void **state)
{
    bdevs_setup(state);
    pollers_start();
    return 0;
}

static int teardown(void **state)
{
    pollers_stop();
    return bdevs_teardown(state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(deep_queues_leave_turns_for_a_shallow_one),
        cmocka_unit_test(huge_requests_get_no_more_bytes_than_small_ones),
        cmocka_unit_test(quiet_queues_are_seldom_polled_but_never_missed),
        cmocka_unit_test(interrupts_wait_only_for_a_round_that_is_under_way),
        cmocka_unit_test(a_ram_disk_s_long_copies_give_way_once_and_its_poller_leaves),
        cmocka_unit_test(ram_disks_take_turns_at_one_long_copy_and_keep_up_with_short_ones),
        cmocka_unit_test(timers_fire_once_and_in_order),
        cmocka_unit_test(the_balancer_makes_the_move_that_helps_most),
        cmocka_unit_test(the_balancer_leaves_well_alone),
        cmocka_unit_test(queues_go_near_their_drive),
        cmocka_unit_test(a_drive_has_the_node_of_its_bus),
    };

    return cmocka_run_group_tests(tests, setup, teardown);
}
