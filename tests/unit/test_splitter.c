/* Requests of any shape, against back ends that check their limits by rules of their own. */
#include "tests/unit/support/unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/iov.h"
#include "bdev/core/bdev.h"
#include "bdev/core/cancel.h"
#include "bdev/core/splitter.h"
#include "bdev/layers/split.h"

#define DISK_BYTES (2 * MIB)
#define SEGMENTS_MAX 300

struct strict {
    struct bdev bdev;
    struct bdev_limits rules; /* as given, with zeros for "none" */
    char *data;
    bool holding;
    struct bdev_io_list held;
    unsigned requests, fail_request; /* counted from 1 */
    const void *last_buffer;
    uint8_t last_flags;
};

static char arena[8 * MIB] __attribute__((aligned(4096)));

static void check_rules(const struct strict *disk, const struct bdev_io *io)
{
    const struct bdev_limits *rules = &disk->rules;
    uint64_t max = io->op == BDEV_DISCARD        ? rules->max_discard_bytes
                   : io->op == BDEV_WRITE_ZEROES ? rules->max_zeroes_bytes
                                                 : rules->max_transfer_bytes;

    assert_int_equal((io->offset | io->length) % disk->bdev.block_size, 0);
    assert_true(!max || io->length <= max);
    assert_false(rules->zeroes_by_writing && io->op == BDEV_WRITE_ZEROES);
    if (rules->boundary_bytes)
        assert_int_equal(io->offset / rules->boundary_bytes,
                         (io->offset + io->length - 1) / rules->boundary_bytes);
    if (io->op != BDEV_READ && io->op != BDEV_WRITE)
        return;
    assert_int_equal(iov_bytes(io->iov, io->iov_count), io->length);
    assert_true(!rules->max_segments || io->iov_count <= rules->max_segments);
    for (unsigned i = 0; i < io->iov_count; i++) {
        uintptr_t start = (uintptr_t)io->iov[i].iov_base, end = start + io->iov[i].iov_len;

        assert_false(rules->private_buffers && start - (uintptr_t)arena < sizeof(arena));
        assert_int_equal(start % (rules->address_alignment ?: 1), 0);
        assert_int_equal(io->iov[i].iov_len % (rules->length_alignment ?: 1), 0);
        assert_true(i == 0 || start % (rules->joint_alignment ?: 1) == 0);
        assert_true(i + 1 == io->iov_count || end % (rules->joint_alignment ?: 1) == 0);
    }
}

static void strict_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct strict *disk = container_of(bdev, struct strict, bdev);

    check_rules(disk, io);
    if (disk->holding) {
        bdev_io_list_push(&disk->held, io);
        return;
    }
    disk->last_buffer = io->iov_count ? io->iov[0].iov_base : NULL;
    disk->last_flags = io->flags;
    if (io->op == BDEV_READ)
        iov_scatter(io->iov, io->iov_count, 0, disk->data + io->offset, io->length);
    else if (io->op == BDEV_WRITE)
        iov_gather(disk->data + io->offset, io->iov, io->iov_count, 0, io->length);
    else
        memset(disk->data + io->offset, 0, io->length);
    bdev_complete(io, ++disk->requests == disk->fail_request ? -ENOSPC : 0);
}

static void strict_destroy(struct bdev *bdev)
{
    struct strict *disk = container_of(bdev, struct strict, bdev);

    free(disk->data);
    free(disk);
}

static struct strict *strict_create(uint32_t block_size, struct bdev_limits rules)
{
    static const struct bdev_ops ops = {"strict", "", strict_submit, strict_destroy};
    static unsigned made;
    struct strict *disk = must_alloc(sizeof(*disk));
    struct error error;
    char name[24];

    disk->bdev =
        (struct bdev){.ops = &ops, .size = DISK_BYTES, .block_size = block_size, .limits = rules};
    disk->rules = rules;
    disk->data = must_alloc(DISK_BYTES);
    snprintf(name, sizeof(name), "disk%u", made++);
    assert_int_equal(bdev_register(&disk->bdev, name, NULL, &error), 0);
    return disk;
}

static void release(struct strict *disk)
{
    disk->holding = false;
    for (struct bdev_io *io; (io = bdev_io_list_pop(&disk->held));)
        strict_submit(&disk->bdev, io);
}

static unsigned ended;

static void count_end(struct bdev_io *io)
{
    ended++;
}

static void turn_until_ended(unsigned count)
{
    for (unsigned turns = 0; ended < count; turns++) {
        assert_true(turns < 100000);
        reactor_turn(reactor_self);
    }
    assert_int_equal(ended, count);
    ended = 0;
}

/* Cuts `bytes` into segments, some of them tidy and some not. */
static unsigned random_list(uint64_t *seed, struct iovec *iov, uint64_t bytes)
{
    static const unsigned grains[] = {1, 4, 512, 4096};
    unsigned untidy = random_below(seed, 4), count = 0;
    uint64_t place = 0;

    for (; bytes; bytes -= iov[count++].iov_len) {
        unsigned grain = grains[random_below(seed, 4) < untidy ? random_below(seed, 4) : 3];
        uint64_t length = (1 + random_below(seed, 8192 / grain)) * grain;

        place = align_up(place, 4096) + random_below(seed, 4096 / grain) * grain;
        iov[count] =
            (struct iovec){arena + place, count == SEGMENTS_MAX - 1 ? bytes : MIN(length, bytes)};
        place += iov[count].iov_len;
    }
    return count;
}

static void run_random_requests(uint32_t block_size, struct bdev_limits rules)
{
    static const uint8_t ops[] = {BDEV_READ,  BDEV_READ,    BDEV_WRITE,
                                  BDEV_WRITE, BDEV_DISCARD, BDEV_WRITE_ZEROES};
    struct strict *disk = strict_create(block_size, rules);
    char *model = must_alloc(DISK_BYTES), *flat = must_alloc(DISK_BYTES);
    struct iovec iov[SEGMENTS_MAX];
    uint64_t seed = block_size, blocks = DISK_BYTES / block_size;

    for (int round = 0; round < 200; round++) {
        uint64_t count = 1 + random_below(&seed, round % 10 ? 16 : blocks);
        struct bdev_io io = {.op = ops[random_below(&seed, ARRAY_SIZE(ops))],
                             .iov = iov,
                             .offset = random_below(&seed, blocks - count + 1) * block_size,
                             .length = count * block_size,
                             .done = count_end};
        char *expected = model + io.offset;

        if (io.op == BDEV_READ || io.op == BDEV_WRITE)
            io.iov_count = random_list(&seed, iov, io.length);
        for (uint64_t i = 0; io.op != BDEV_READ && i < io.length; i += sizeof(uint64_t))
            *(uint64_t *)&expected[i] = io.op == BDEV_WRITE ? random_below(&seed, UINT64_MAX) : 0;
        if (io.op == BDEV_WRITE)
            iov_scatter(iov, io.iov_count, 0, expected, io.length);
        bdev_submit(&disk->bdev, &io);
        turn_until_ended(1);
        assert_int_equal(io.status, 0);
        if (io.op == BDEV_READ) {
            iov_gather(flat, iov, io.iov_count, 0, io.length);
            assert_int_equal(memcmp(flat, expected, io.length), 0);
        }
    }
    assert_int_equal(memcmp(disk->data, model, DISK_BYTES), 0);
    free(flat);
    free(model);
}

static const struct bdev_limits direct_io = {.address_alignment = 512, .length_alignment = 512};

static void any_list_is_served_within_any_limits(void **state)
{
    run_random_requests(512, direct_io);
    run_random_requests(4096, (struct bdev_limits){.address_alignment = 4096,
                                                   .length_alignment = 4096,
                                                   .max_segments = 3});
    run_random_requests(512, (struct bdev_limits){.address_alignment = 4,
                                                  .joint_alignment = 4096,
                                                  .max_transfer_bytes = 24 * KIB,
                                                  .zeroes_by_writing = true});
    run_random_requests(4096, (struct bdev_limits){.boundary_bytes = 64 * KIB,
                                                   .max_discard_bytes = 8 * KIB,
                                                   .max_zeroes_bytes = 12 * KIB});
    run_random_requests(4096, (struct bdev_limits){.max_segments = 1});
    run_random_requests(512, (struct bdev_limits){.private_buffers = true});
}

static void small_requests_that_are_copied_keep_a_deep_queue(void **state)
{
    struct strict *disk = strict_create(512, (struct bdev_limits){.private_buffers = true});
    const struct iovec iov = {arena, 4 * KIB};
    struct bdev_io ios[64];
    unsigned held = 0;

    disk->holding = true;
    for (struct bdev_io *io = ios; io < ios + ARRAY_SIZE(ios); io++) {
        *io = (struct bdev_io){
            .op = BDEV_WRITE, .iov = &iov, .iov_count = 1, .length = 4 * KIB, .done = count_end};
        arena[0] = 'a';
        bdev_submit(&disk->bdev, io);
    }
    arena[0] = 'b';
    for (struct bdev_io *io = disk->held.first; io; io = io->next)
        held++;
    assert_int_equal(held, ARRAY_SIZE(ios));
    release(disk);
    turn_until_ended(ARRAY_SIZE(ios));
    assert_int_equal(disk->data[0], 'a');
}

static void only_unaligned_buffers_are_copied(void **state)
{
    struct strict *disk = strict_create(512, direct_io);

    assert_int_equal(bdev_io_wait(&disk->bdev, BDEV_WRITE, 0, 0, MIB, arena + 512), 0);
    assert_ptr_equal(disk->last_buffer, arena + 512);
    assert_int_equal(disk->requests, 1);
    assert_int_equal(bdev_io_wait(&disk->bdev, BDEV_WRITE, BDEV_FUA, 0, 512, arena + 1), 0);
    assert_ptr_not_equal(disk->last_buffer, arena + 1);
    assert_int_equal(disk->last_flags, BDEV_FUA | BDEV_INTERNAL);
}

static void a_failed_piece_fails_the_request_once(void **state)
{
    struct strict *disk = strict_create(512, (struct bdev_limits){.max_transfer_bytes = 512});
    struct bdev_stats stats;

    disk->fail_request = 3;
    assert_int_equal(bdev_io_wait(&disk->bdev, BDEV_WRITE, 0, 0, MIB, arena), -ENOSPC);
    assert_true(disk->requests < MIB / 512);
    assert_int_equal(bdev_io_wait(&disk->bdev, BDEV_WRITE, 0, 0, MIB, arena), 0);
    bdev_stats_collect(&disk->bdev, &stats, 0);
    assert_int_equal(stats.op[BDEV_WRITE].errors, 1);
    assert_int_equal(stats.op[BDEV_WRITE].ops, 1);
    assert_int_equal(stats.op[BDEV_WRITE].bytes, MIB);
}

static void submit_unaligned(struct strict *disk, struct bdev_io *ios, unsigned count)
{
    static const struct iovec iov = {arena + 1, 256 * KIB};

    for (unsigned i = 0; i < count; i++) {
        ios[i] = (struct bdev_io){
            .op = BDEV_READ, .iov = &iov, .iov_count = 1, .length = 256 * KIB, .done = count_end};
        bdev_submit(&disk->bdev, &ios[i]);
    }
}

static void a_hung_bdev_leaves_buffers_for_others(void **state)
{
    struct strict *hung = strict_create(512, direct_io), *other = strict_create(512, direct_io);
    static struct bdev_io hung_ios[200], other_ios[200];

    hung->holding = true;
    submit_unaligned(hung, hung_ios, 200);
    submit_unaligned(other, other_ios, 200);
    turn_until_ended(200);
    release(hung);
    turn_until_ended(200);
}

static unsigned count_held(const struct strict *disk)
{
    unsigned held = 0;

    for (struct bdev_io *io = disk->held.first; io; io = io->next)
        held++;
    return held;
}

static void no_number_of_hung_bdevs_starves_another(void **state)
{
    static struct bdev_io ios[120][20];
    struct strict *disks[120];

    for (int i = 0; i < 120; i++) {
        disks[i] = strict_create(512, direct_io);
        disks[i]->holding = true;
        submit_unaligned(disks[i], ios[i], 20);
        assert_int_equal(count_held(disks[i]), 12);
    }
    release(disks[119]);
    turn_until_ended(20);
    for (int i = 0; i < 119; i++)
        release(disks[i]);
    turn_until_ended(119 * 20);
    for (int i = 0; i < 120 * 20; i++)
        assert_int_equal(ios[i / 20][i % 20].status, 0);
}

static void a_request_is_cut_off_only_when_no_device_has_a_piece_of_it(void **state)
{
    struct strict *disk = strict_create(512, direct_io);
    const struct iovec iov = {arena + 1, 2 * MIB};
    struct bdev_io ios[3];

    disk->holding = true;
    for (struct bdev_io *io = ios; io < ios + ARRAY_SIZE(ios); io++) {
        *io = (struct bdev_io){
            .op = BDEV_READ, .iov = &iov, .iov_count = 1, .length = 2 * MIB, .done = count_end};
        bdev_submit(&disk->bdev, io);
    }
    bdev_cut_off((struct bdev_span){ios, 2 * sizeof(ios[0])});
    turn_until_ended(1);
    assert_int_equal(ios[1].status, -ECANCELED);
    assert_int_equal(ios[0].depth, 1);
    assert_int_equal(count_held(disk), 12);
    release(disk);
    turn_until_ended(2);
    assert_int_equal(ios[0].status, -ECANCELED);
    assert_int_equal(ios[2].status, 0);
    assert_int_equal(disk->requests, 12 + 16);
}

static void each_layer_checks_and_counts(void **state)
{
    struct strict *disk = strict_create(512, direct_io);
    struct iovec iov = {arena, 512};
    struct bdev_io io = {
        .op = BDEV_WRITE, .iov = &iov, .iov_count = 1, .length = 512, .done = count_end};
    struct bdev_stats stats;
    struct error error;

    assert_int_equal(bdev_split_create(&disk->bdev, 2, 0, &error), 0);
    struct bdev *first = bdev_split_part(&disk->bdev, 0), *second = bdev_split_part(&disk->bdev, 1);
    assert_int_equal(bdev_io_wait(first, BDEV_WRITE, 0, MIB - 512, 1024, arena), -ERANGE);
    assert_int_equal(bdev_io_wait(second, BDEV_DISCARD, 0, -MIB, MIB, NULL), -ERANGE);
    assert_int_equal(bdev_io_wait(first, BDEV_READ, 0, 1, 512, arena), -ERANGE);
    assert_int_equal(disk->requests, 0);

    arena[0] = 'x';
    bdev_submit(second, &io);
    fake_now += 700;
    turn_until_ended(1);
    assert_int_equal(disk->data[MIB], 'x');
    bdev_stats_collect(second, &stats, 0);
    assert_int_equal(stats.op[BDEV_WRITE].latency_ticks, 700);
    bdev_stats_collect(&disk->bdev, &stats, 0);
    assert_int_equal(stats.op[BDEV_WRITE].bytes, 512);
    assert_int_equal(stats.latency_ticks.buckets[histogram_bucket(700)], 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_list_is_served_within_any_limits),
        cmocka_unit_test(small_requests_that_are_copied_keep_a_deep_queue),
        cmocka_unit_test(only_unaligned_buffers_are_copied),
        cmocka_unit_test(a_failed_piece_fails_the_request_once),
        cmocka_unit_test(a_hung_bdev_leaves_buffers_for_others),
        cmocka_unit_test(no_number_of_hung_bdevs_starves_another),
        cmocka_unit_test(a_request_is_cut_off_only_when_no_device_has_a_piece_of_it),
        cmocka_unit_test(each_layer_checks_and_counts),
    };

    return cmocka_run_group_tests(tests, bdevs_setup, bdevs_teardown);
}
