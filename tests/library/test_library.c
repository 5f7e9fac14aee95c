/* The public interface, as a program uses it. The working folder has bdevs.json. */
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>
#undef fail /* base/error.h has one too */

#include "lib/internal.h"

#define BLOCK 4096
#define CLUSTER (1024 * 1024)

static struct ringway_disk *open_disk(const char *name)
{
    struct ringway_disk *disk;

    assert_int_equal(ringway_open(name, &disk), 0);
    return disk;
}

static struct ringway_channel *open_channel(unsigned depth)
{
    struct ringway_channel *channel;

    assert_int_equal(ringway_channel_open(depth, &channel), 0);
    return channel;
}

static int run(struct ringway_channel *channel, struct ringway_disk *disk, enum ringway_op op,
               uint64_t offset, uint64_t length, void *buffer)
{
    struct ringway_request request = {disk, op, false, offset, length, buffer, &request};
    struct ringway_completion completion;

    assert_int_equal(ringway_submit(channel, &request), 0);
    while (!ringway_poll(channel, &completion, 1))
        ;
    assert_ptr_equal(completion.cookie, &request);
    return completion.status;
}

static void assert_refused(int rc, int code, const char *words)
{
    assert_int_equal(rc, code);
    if (!strstr(ringway_error(), words))
        assert_string_equal(ringway_error(), words);
}

static void start(void **state)
{
    struct ringway_disk *disk;

    assert_refused(ringway_open("ram", &disk), -EINVAL, "ringway_start() first");
    assert_refused(ringway_start(0), -EINVAL, "1 to 64");
    assert_refused(ringway_start(65), -EINVAL, "1 to 64");
    assert_int_equal(ringway_start(2), 0);
    assert_refused(ringway_start(2), -EINVAL, "only once");
    assert_refused(ringway_configure("absent.json"), -ENOENT, "absent.json");
    assert_int_equal(ringway_configure("bdevs.json"), 0);
    assert_refused(ringway_configure("bdevs.json"), -EINVAL, "only one");
    assert_int_equal(ringway_create("ram", "malloc:1M", false), 0);
    assert_refused(ringway_create("ram", "null", false), -EEXIST, "ram");
    assert_refused(ringway_create("other", "tape:/dev/st0", false), -EINVAL, "is none of");
    assert_refused(ringway_create("other", "null", true), -EINVAL, "cannot be read-only");
    assert_refused(ringway_open("rom", &disk), -ENODEV, "no bdev 'rom'; there are: file, pool/");
    assert_refused(ringway_open("file", &disk), -EBUSY, "is claimed by");
}

static void each_operation(void **state)
{
    static char written[3 * BLOCK], seen[3 * BLOCK];
    struct ringway_channel *channel = open_channel(1);
    struct ringway_disk *ram = open_disk("ram"), *snapshot = open_disk("pool/frozen");
    struct ringway_geometry geometry = ringway_geometry(ram);

    assert_int_equal(geometry.size, 1 << 20);
    assert_int_equal(geometry.block_size, 512);
    assert_false(geometry.read_only);
    memset(written, 'w', sizeof(written));
    assert_int_equal(run(channel, ram, RINGWAY_WRITE, BLOCK, sizeof(written), written), 0);
    assert_int_equal(run(channel, ram, RINGWAY_WRITE_ZEROES, BLOCK, BLOCK, NULL), 0);
    assert_int_equal(run(channel, ram, RINGWAY_DISCARD, 3 * BLOCK, BLOCK, NULL), 0);
    assert_int_equal(run(channel, ram, RINGWAY_FLUSH, 7, 7, NULL), 0);
    assert_int_equal(run(channel, ram, RINGWAY_READ, BLOCK, sizeof(seen), seen), 0);
    memset(written, 0, BLOCK);
    assert_memory_equal(seen, written, 2 * BLOCK);

    assert_int_equal(run(channel, ram, RINGWAY_READ, geometry.size, BLOCK, seen), -ERANGE);
    assert_int_equal(run(channel, ram, RINGWAY_READ, 1, BLOCK, seen), -ERANGE);
    assert_true(ringway_geometry(snapshot).read_only);
    assert_int_equal(run(channel, snapshot, RINGWAY_WRITE, 0, BLOCK, seen), -EROFS);
    assert_refused(ringway_submit(channel, &(struct ringway_request){ram, RINGWAY_READ}), -EINVAL,
                   "buffer");
    assert_refused(ringway_stop(), -EBUSY, "3 disks or channels");
    ringway_channel_close(channel);
    ringway_close(ram);
    ringway_close(snapshot);
}

static void limits(void **state)
{
    struct ringway_channel *first = open_channel(2), *second = open_channel(1), *third;
    struct ringway_disk *disk = open_disk("ram");
    struct ringway_request flush = {disk, RINGWAY_FLUSH};

    assert_refused(ringway_channel_open(1, &third), -EBUSY, "all 2 channels");
    ringway_channel_close(second);
    assert_refused(ringway_channel_open(0, &third), -EINVAL, "depth");
    assert_int_equal(ringway_submit(first, &flush), 0);
    assert_int_equal(ringway_submit(first, &flush), 0);
    assert_int_equal(ringway_poll(first, NULL, 0), 0);
    assert_int_equal(ringway_submit(first, &flush), -EAGAIN);
    ringway_channel_close(first);
    ringway_close(disk);
}

static pthread_t submitter;

static void note_thread(struct bdev *bdev, struct bdev_io *io)
{
    submitter = pthread_self();
    bdev_complete(io, 0);
}

static void destroy_nothing(struct bdev *bdev)
{
}

static void the_caller_does_the_work_and_survives_a_removal(void **state)
{
    static const struct bdev_ops ops = {"spy", "Spy", note_thread, destroy_nothing};
    static struct bdev spy = {&ops, .size = BLOCK, .block_size = BLOCK};
    struct library_call call;

    library_enter(&call);
    assert_int_equal(library_leave(&call, bdev_register(&spy, "spy", NULL, library_error())), 0);

    struct ringway_channel *channel = open_channel(1);
    struct ringway_disk *disk = open_disk("spy");
    assert_int_equal(run(channel, disk, RINGWAY_FLUSH, 0, 0, NULL), 0);
    assert_true(pthread_equal(submitter, pthread_self()));

    library_enter(&call);
    bdev_remove(bdev_find("spy", library_error()));
    library_leave(&call, 0);
    assert_int_equal(ringway_geometry(disk).size, 0);
    assert_int_equal(run(channel, disk, RINGWAY_FLUSH, 0, 0, NULL), -ENODEV);
    ringway_channel_close(channel);
    ringway_close(disk);
}

/* A store's first writes are made by the first reactor. */
static void an_idle_channel_holds_up_no_other(void **state)
{
    struct ringway_channel *idle = open_channel(1), *busy = open_channel(1);
    struct ringway_disk *disk = open_disk("pool/volume");
    char *block = ringway_alloc(BLOCK);

    for (int i = 0; i < 4; i++) {
        memset(block, 'a' + i, BLOCK);
        assert_int_equal(run(busy, disk, RINGWAY_WRITE, (uint64_t)i * CLUSTER, BLOCK, block), 0);
    }
    assert_int_equal(run(busy, disk, RINGWAY_FLUSH, 0, 0, NULL), 0);
    assert_int_equal(run(idle, disk, RINGWAY_READ, CLUSTER, BLOCK, block), 0);
    assert_int_equal(block[BLOCK - 1], 'b');
    ringway_channel_close(idle);
    ringway_channel_close(busy);
    ringway_close(disk);
    ringway_free(block, BLOCK);
}

struct visitor {
    struct ringway_disk *disk;
    uint64_t offset;
    pthread_t thread;
};

static void *visit(void *argument)
{
    const struct visitor *visitor = argument;
    struct ringway_channel *channel = open_channel(1);
    uint64_t written[BLOCK / 8], seen[BLOCK / 8];

    for (uint64_t at = visitor->offset; at < visitor->offset + 8 * BLOCK; at += BLOCK) {
        for (size_t i = 0; i < ARRAY_SIZE(written); i++)
            written[i] = at + i;
        assert_int_equal(run(channel, visitor->disk, RINGWAY_WRITE, at, BLOCK, written), 0);
        assert_int_equal(run(channel, visitor->disk, RINGWAY_READ, at, BLOCK, seen), 0);
        assert_memory_equal(seen, written, BLOCK);
    }
    ringway_channel_close(channel);
    return NULL;
}

static void threads_come_and_go(void **state)
{
    struct ringway_disk *disk = open_disk("pool/volume");
    struct visitor visitors[2];

    for (uint64_t i = 0; i < 12; i++) {
        struct visitor *visitor = &visitors[i % 2];

        if (i >= 2)
            pthread_join(visitor->thread, NULL);
        if (i >= 10)
            continue;
        *visitor = (struct visitor){disk, (4 + i) * CLUSTER};
        assert_int_equal(pthread_create(&visitor->thread, NULL, visit, visitor), 0);
    }
    ringway_close(disk);
}

static void stop(void **state)
{
    struct ringway_channel *channel;

    assert_int_equal(ringway_stop(), 0);
    assert_refused(ringway_channel_open(1, &channel), -EINVAL, "has been stopped");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(start),
        cmocka_unit_test(each_operation),
        cmocka_unit_test(limits),
        cmocka_unit_test(the_caller_does_the_work_and_survives_a_removal),
        cmocka_unit_test(an_idle_channel_holds_up_no_other),
        cmocka_unit_test(threads_come_and_go),
        cmocka_unit_test(stop),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
