/* Disks that share a drive's queue, on a fake clock whose tick is a nanosecond. */
#include "tests/unit/support/unit.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "bdev/core/qos.h"
#include "bdev/layers/split.h"

#define DISKS 40
#define DEPTH_MAX 1024
/* The drive ends one request at a time, in order, and takes this long for each 16 KiB. */
#define SERVICE_NS (50 * NS_PER_US)

static struct {
    struct bdev bdev;
    struct bdev_io_list queue;
    uint64_t queued, busy_until;
    bool hangs;
} drive;

/* Keeps `depth` requests in flight, like a guest. */
static struct guest {
    struct bdev *bdev;
    uint64_t bytes, ended, longest_ns;
    unsigned in_flight;
    bool stopping;
    struct request {
        struct bdev_io io;
        struct guest *guest;
    } requests[DEPTH_MAX];
} guests[DISKS];

static void drive_submit(struct bdev *bdev, struct bdev_io *io)
{
    bdev_io_list_push(&drive.queue, io);
    drive.queued++;
}

static void drive_destroy(struct bdev *bdev)
{
}

static void run(uint64_t ns)
{
    for (uint64_t end = fake_now + ns; fake_now < end; fake_now += SERVICE_NS) {
        if (drive.queue.first && fake_now >= drive.busy_until && !drive.hangs) {
            struct bdev_io *io = bdev_io_list_pop(&drive.queue);

            drive.queued--;
            drive.busy_until = fake_now + howmany(io->length, 16 * KIB) * SERVICE_NS;
            bdev_complete(io, 0);
        }
        reactor_turn(reactor_self);
    }
}

static void on_done(struct bdev_io *io);

static void submit(struct request *request, struct guest *guest)
{
    *request = (struct request){
        {.op = BDEV_WRITE, .length = guest->bytes, .done = on_done, .unthrottle = &guest->stopping},
        guest};
    guest->in_flight++;
    bdev_submit(guest->bdev, &request->io);
}

static void on_done(struct bdev_io *io)
{
    struct request *request = container_of(io, struct request, io);
    struct guest *guest = request->guest;

    assert_int_equal(io->status, 0);
    guest->ended++;
    guest->in_flight--;
    guest->longest_ns = MAX(guest->longest_ns, fake_now - io->start_ticks);
    if (!guest->stopping)
        submit(request, guest);
}

static void start(unsigned number, unsigned depth, uint64_t bytes, uint64_t weight)
{
    struct guest *guest = &guests[number];

    guest->bytes = bytes;
    if (weight)
        bdev_qos_set(guest->bdev, &(struct qos_settings){.weight = weight}, NULL);
    while (depth--)
        submit(&guest->requests[depth], guest);
}

/* Gives the windows time to settle, and then counts for a second. */
static void measure(void)
{
    run(700 * NS_PER_MS);
    for (unsigned i = 0; i < DISKS; i++)
        guests[i].ended = guests[i].longest_ns = 0;
    run(NS_PER_S);
}

static void assert_part(unsigned number, double part)
{
    double found = (double)guests[number].ended * howmany(guests[number].bytes, 16 * KIB) *
                   SERVICE_NS / NS_PER_S;

    assert_float_equal(found, part, 0.03);
}

static void a_disk_that_is_alone_is_not_held_back(void **state)
{
    start(0, DEPTH_MAX, 128 * KIB, 1);
    measure();
    assert_int_equal(drive.queued, DEPTH_MAX);
}

static void a_deep_queue_does_not_own_the_drive_s(void **state)
{
    start(0, 256, 128 * KIB, 0);
    start(1, 1, 4 * KIB, 0);
    measure();
    assert_in_range(guests[1].longest_ns, 0, (QOS_DEPTH_DEFAULT + 16) * SERVICE_NS);
    assert_in_range(drive.queued, 30, 34);

    guests[1].stopping = true;
    run(2 * NS_PER_S);
    assert_int_equal(drive.queued, 256);
}

static void parts_follow_weights_whatever_the_depths_and_sizes(void **state)
{
    start(0, DEPTH_MAX, 4 * KIB, 0);
    start(1, 100, 64 * KIB, 0);
    start(2, 200, 16 * KIB, 300);
    measure();
    assert_part(0, 0.2);
    assert_part(1, 0.2);
    assert_part(2, 0.6);

    guests[2].stopping = true;
    measure();
    assert_part(0, 0.5);
    assert_in_range(drive.queued, 150, 170);
}

static void a_short_drive_queue_makes_weights_count_for_shallow_disks(void **state)
{
    start(0, 32, 4 * KIB, 100);
    start(1, 32, 4 * KIB, 300);
    measure();
    assert_part(0, 0.5);
    bdev_qos_set(&drive.bdev, &(struct qos_settings){.drive_depth = 32}, NULL);
    measure();
    assert_part(0, 0.25);
}

static void what_light_disks_leave_goes_to_a_heavy_one(void **state)
{
    start(0, DEPTH_MAX, 4 * KIB, 1);
    for (unsigned i = 1; i < DISKS; i++)
        start(i, 1, 4 * KIB, QOS_WEIGHT_MAX);
    measure();
    assert_in_range(drive.queued, QOS_DEPTH_DEFAULT - 10, QOS_DEPTH_DEFAULT + 10);
}

static void nothing_waits_behind_a_stall_or_a_stop(void **state)
{
    start(0, 500, 4 * KIB, 0);
    start(1, 500, 4 * KIB, 0);
    measure();
    drive.hangs = true;
    guests[0].stopping = true;
    bdev_qos_unthrottle();
    assert_in_range(drive.queued, 500 + 120, 500 + 136);
    run(260 * NS_PER_MS);
    assert_int_equal(drive.queued, 1000);
}

static int setup(void **state)
{
    static const struct bdev_ops ops = {"test", "Test", drive_submit, drive_destroy};
    struct error error;
    char name[16];

    bdevs_setup(state);
    drive = (__typeof__(drive)){{.ops = &ops, .size = DISKS * GIB, .block_size = 512}};
    assert_int_equal(bdev_register(&drive.bdev, "drive", NULL, &error), 0);
    assert_int_equal(bdev_split_create(&drive.bdev, DISKS, GIB, &error), 0);
    for (unsigned i = 0; i < DISKS; i++) {
        snprintf(name, sizeof(name), "drivep%u", i);
        guests[i] = (struct guest){bdev_find(name, NULL)};
    }
    return 0;
}

static int teardown(void **state)
{
    drive.hangs = false;
    for (unsigned i = 0; i < DISKS; i++)
        guests[i].stopping = true;
    run(NS_PER_S);
    for (unsigned i = 0; i < DISKS; i++)
        assert_int_equal(guests[i].in_flight, 0);
    return bdevs_teardown(state);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_disk_that_is_alone_is_not_held_back),
        TEST(a_deep_queue_does_not_own_the_drive_s),
        TEST(parts_follow_weights_whatever_the_depths_and_sizes),
        TEST(a_short_drive_queue_makes_weights_count_for_shallow_disks),
        TEST(what_light_disks_leave_goes_to_a_heavy_one),
        TEST(nothing_waits_behind_a_stall_or_a_stop),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
