/* The SCSI emulation on a RAM disk, with no transport. */
#include "tests/unit/support/unit.h"

#include "bdev/backends/memory.h"
#include "vhost/scsi/scsi.h"
#include "vhost/scsi/wire.h"

#define BLOCK 512
#define BLOCKS 1024
#define DISK_BYTES (BLOCK * BLOCKS)
#define CDB(...) ((const uint8_t[SCSI_CDB_BYTES]){__VA_ARGS__})
#define BE16(n) (uint8_t)((n) >> 8), (uint8_t)(n)
#define CDB_10(opcode, flags, lba, blocks) CDB(opcode, flags, 0, 0, BE16(lba), 0, BE16(blocks))
#define CDB_16(opcode, flags, lba, blocks)                                                         \
    CDB(opcode, flags, 0, 0, 0, 0, 0, 0, BE16(lba), 0, 0, BE16(blocks))

enum direction {
    IN,
    OUT
};

static struct scsi_port port;
static struct bdev *bdev;
static struct scsi_command command;
static struct event ended;
static uint8_t data[DISK_BYTES], model[DISK_BYTES], contents[DISK_BYTES];
static uint64_t seed;

static void signal_ended(struct scsi_command *unused)
{
    event_signal(&ended);
}

/* Returns the sense, which is 0 for any status but CHECK CONDITION. */
static uint32_t run(const uint8_t *cdb, enum direction direction, size_t bytes)
{
    size_t cut = random_below(&seed, bytes + 1);
    struct iovec iov[] = {{data, cut}, {data + cut, bytes - cut}};

    /* A transport sets only what it must. */
    memset(&command, 0xa5, sizeof(command));
    memcpy(command.cdb, cdb, SCSI_CDB_BYTES);
    command.iov = iov + !cut;
    command.iov_count = (cut > 0) + (cut < bytes);
    command.in_bytes = direction == IN ? bytes : 0;
    command.out_bytes = direction == OUT ? bytes : 0;
    command.done = signal_ended;
    command.io.unthrottle = NULL;
    ended = (struct event){0};
    scsi_execute(&port, 0, 0, &command);
    reactor_await(&ended);

    assert_true(command.result.transferred <= bytes);
    if (command.result.status != SCSI_CHECK_CONDITION)
        return 0;
    if (command.sense[0] == 0x72)
        return get_be(command.sense + 1, 3);
    return command.sense[2] << 16 | get_be(command.sense + 12, 2);
}

static void succeed(const uint8_t *cdb, enum direction direction, size_t bytes)
{
    assert_int_equal(run(cdb, direction, bytes), 0);
    assert_int_equal(command.result.response | command.result.status, 0);
}

static void randomize(uint8_t *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        bytes[i] = random_below(&seed, 256);
}

static void assert_disk_matches_model(void)
{
    assert_int_equal(bdev_io_wait(bdev, BDEV_READ, 0, 0, DISK_BYTES, contents), 0);
    assert_memory_equal(contents, model, DISK_BYTES);
}

static int set_up(void **state)
{
    struct bdev_memory_options options = {.name = "ram", .num_blocks = BLOCKS, .block_size = BLOCK};
    struct error error;

    bdevs_setup(state);
    port = (struct scsi_port){.name = "vm"};
    assert_int_equal(bdev_malloc_create(&options, &bdev, &error), 0);
    assert_int_equal(scsi_port_attach(&port, 0, 0, bdev, (struct scsi_lun_options){0}, &error), 0);
    randomize(model, DISK_BYTES);
    assert_int_equal(bdev_io_wait(bdev, BDEV_WRITE, 0, 0, DISK_BYTES, model), 0);
    succeed(CDB(OP_REQUEST_SENSE, 1, 0, 0, 8), IN, 8);
    assert_int_equal(get_be(data + 1, 3), SENSE_POWER_ON);
    return 0;
}

static int tear_down(void **state)
{
    scsi_port_clear(&port);
    return bdevs_teardown(state);
}

static void every_size_of_read_and_write_finds_its_blocks(void **state)
{
    const uint8_t *writes[] = {CDB(0x0a, 0, BE16(300), 0), CDB_10(0x2a, 0, 300, 256),
                               CDB(0xaa, 0, 0, 0, BE16(300), 0, 0, BE16(256)),
                               CDB_16(0x8a, 0, 300, 256)};

    for (size_t i = 0; i < ARRAY_SIZE(writes); i++) {
        uint8_t read[SCSI_CDB_BYTES];

        randomize(data, 256 * BLOCK);
        memcpy(model + 300 * BLOCK, data, 256 * BLOCK);
        succeed(writes[i], OUT, 256 * BLOCK);
        assert_disk_matches_model();
        memcpy(read, writes[i], sizeof(read));
        read[0] -= 2;
        memset(data, 0, DISK_BYTES);
        succeed(read, IN, 256 * BLOCK);
        assert_memory_equal(data, model + 300 * BLOCK, 256 * BLOCK);
    }
}

static void long_ranges_pass_through_the_buffer(void **state)
{
    randomize(data, DISK_BYTES);
    for (size_t i = 0; i < 300 * BLOCK; i++)
        model[5 * BLOCK + i] |= data[i];
    succeed(CDB_16(0x8b, 0, 5, 300), OUT, 300 * BLOCK);

    /* A length of 0 reaches the end, and the UNMAP bit must not lose the pattern. */
    for (size_t lba = 700; lba < BLOCKS; lba++)
        memcpy(model + lba * BLOCK, data, BLOCK);
    succeed(CDB_10(0x41, 0x08, 700, 0), OUT, BLOCK);
    succeed(CDB_10(0x2f, 0x06, 700, 324), OUT, BLOCK);
    assert_int_equal(run(CDB_10(0x2f, 0x06, 699, 2), OUT, BLOCK), SENSE_MISCOMPARE);

    memset(model + 400 * BLOCK, 0, 9 * BLOCK);
    succeed(CDB_16(0x93, 0x01, 400, 9), OUT, 0);
    assert_disk_matches_model();
}

static void a_miscompare_names_its_byte(void **state)
{
    memcpy(data, model, DISK_BYTES);
    data[200001] ^= 1;
    assert_int_equal(run(CDB_10(0x2f, 0x02, 0, BLOCKS), OUT, DISK_BYTES), SENSE_MISCOMPARE);
    assert_int_equal(command.sense[0], 0xf0);
    assert_int_equal(get_be(command.sense + 3, 4), 200001);

    data[700] ^= 1;
    assert_int_equal(run(CDB_16(0x89, 0, 0, 2), OUT, 4 * BLOCK), SENSE_MISCOMPARE);
    assert_int_equal(get_be(command.sense + 3, 4), 700);
    assert_disk_matches_model();
}

static void mode_select_takes_all_of_a_list_or_none(void **state)
{
    enum {
        CACHING = 12,
        CONTROL = 32,
        BYTES = 44
    };
    const uint8_t *select = CDB(0x15, 0x10, 0, 0, BYTES), *write = CDB_10(0x2a, 0, 0, 0);

    succeed(CDB(0x1a, 0, 0x3f, 0, 255), IN, 255);
    memmove(data + CACHING, data + CACHING + 12, BYTES - CACHING);
    data[CONTROL + 2] |= 0x04; /* D_SENSE */
    data[CONTROL + 4] |= 0x08; /* SWP */
    data[CACHING + 2] ^= 0x04; /* WCE */
    assert_int_equal(run(select, OUT, BYTES), SENSE_INVALID_PARAMETER);
    assert_int_equal(get_be(command.sense + 16, 2), CACHING + 2);
    data[CACHING + 2] ^= 0x04;
    assert_int_equal(run(CDB(0x15, 0x10, 0, 0, BYTES - 1), OUT, BYTES), SENSE_LIST_LENGTH);
    succeed(write, OUT, 0);

    succeed(select, OUT, BYTES);
    assert_int_equal(run(write, OUT, 0), SENSE_SOFTWARE_PROTECTED);
    assert_int_equal(command.sense[0], 0x72);
}

static void exactly_the_listed_operations_are_served(void **state)
{
    bool listed[256] = {0};

    succeed(CDB(0xa3, 0x0c, 0, 0, 0, 0, 0, 0, BE16(4096)), IN, 4096);
    for (size_t at = 4; at < command.result.transferred; at += 8)
        listed[data[at]] = true;
    for (unsigned opcode = 0; opcode < 256; opcode++)
        assert_int_equal(run(CDB(opcode), IN, 0) != SENSE_INVALID_OPCODE, listed[opcode]);
}

static uint64_t changes(void)
{
    const struct bdev_counters *counters = bdev->stats[0].op;

    return counters[BDEV_WRITE].ops + counters[BDEV_DISCARD].ops + counters[BDEV_WRITE_ZEROES].ops;
}

static void random_commands_end_and_those_that_fail_change_nothing(void **state)
{
    static const size_t sizes[] = {0, 8, 24, 255, BLOCK, 2 * BLOCK, 4 * BLOCK};
    unsigned good = 0;

    succeed(CDB(0xa3, 0x0c, 0, 0, 0, 0, 0, 0, BE16(4096)), IN, 4096);

    uint8_t list[4096];
    size_t count = command.result.transferred / 8;
    memcpy(list, data + 4, sizeof(list));
    for (unsigned round = 0; round < 20000; round++) {
        const uint8_t *entry = list + 8 * random_below(&seed, count);
        uint8_t cdb[SCSI_CDB_BYTES] = {entry[0], entry[3]};
        uint64_t before = changes();

        for (unsigned n = random_below(&seed, 4); n; n--)
            cdb[1 + random_below(&seed, 15)] = random_below(&seed, round % 2 ? 256 : 3);
        randomize(data, 32);

        uint32_t sense = run(cdb, random_below(&seed, 2), sizes[random_below(&seed, 7)]);
        if (sense || command.result.response)
            assert_int_equal(changes(), before);
        else
            good++;
    }
    assert_in_range(good, 2000, 18000);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(every_size_of_read_and_write_finds_its_blocks),
        TEST(long_ranges_pass_through_the_buffer),
        TEST(a_miscompare_names_its_byte),
        TEST(mode_select_takes_all_of_a_list_or_none),
        TEST(exactly_the_listed_operations_are_served),
        TEST(random_commands_end_and_those_that_fail_change_nothing),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
