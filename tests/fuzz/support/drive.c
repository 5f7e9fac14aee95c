#include "tests/fuzz/support/drive.h"

#include <string.h>

#include "base/iov.h"
#include "bdev/layers/split.h"
#include "tests/fuzz/support/fuzz.h"

struct drive drive;

/* Data moves at the end, so that a buffer that was given up too soon is noticed. */
static void end(struct bdev_io *io, int status)
{
    uint8_t *data = drive.data + io->offset;

    if (status == 0 && io->op == BDEV_READ)
        iov_scatter(io->iov, io->iov_count, 0, data, io->length);
    else if (status == 0 && io->op == BDEV_WRITE)
        iov_gather(data, io->iov, io->iov_count, 0, io->length);
    else if (status == 0)
        memset(data, 0, io->length);
    bdev_complete(io, status);
}

static void check_buffers(const struct bdev_io *io)
{
    bool is_bounced =
        drive.may_bounce && io->iov_count == 1 && !((uintptr_t)io->iov->iov_base % 4096);
    uint64_t bytes = 0;

    for (const struct iovec *iov = io->iov; iov < io->iov + io->iov_count; iov++) {
        CHECK(iov->iov_base);
        CHECK(is_bounced || !drive.may_use || drive.may_use(iov->iov_base, iov->iov_len));
        bytes += iov->iov_len;
    }
    CHECK(bytes == io->length);
}

static void submit(struct bdev *bdev, struct bdev_io *io)
{
    if (io->op != BDEV_FLUSH) {
        CHECK(io->offset >= drive.start && range_fits(io->offset, io->length, drive.end));
        CHECK(io->op == BDEV_READ || !drive.forbids_changes);
    }
    if (io->op == BDEV_READ || io->op == BDEV_WRITE)
        check_buffers(io);
    if (drive.holds)
        bdev_io_list_push(&drive.held, io);
    else
        end(io, 0);
}

static void destroy(struct bdev *bdev)
{
    CHECK(!drive.held.first);
}

struct bdev *drive_create(uint32_t block_size, struct bdev_limits limits)
{
    static const struct bdev_ops ops = {"fuzz", "Checked drive", submit, destroy};
    static uint8_t data[DRIVE_BYTES];
    struct error error;

    drive = (struct drive){
        .bdev = {.ops = &ops, .size = DRIVE_BYTES, .block_size = block_size, .limits = limits},
        .data = data,
        .end = DRIVE_BYTES};
    CHECK(bdev_register(&drive.bdev, "drive", NULL, &error) == 0);
    return &drive.bdev;
}

struct bdev *drive_create_part(uint32_t block_size, struct bdev_limits limits)
{
    struct error error;

    CHECK(bdev_split_create(drive_create(block_size, limits), 3, 0, &error) == 0);
    drive.start = DRIVE_BYTES / 3;
    drive.end = 2 * drive.start;
    memset(drive.data + drive.start, 0, drive.start);
    return bdev_split_part(&drive.bdev, 1);
}

void drive_end_one(unsigned skip, int status)
{
    if (!drive.held.first)
        return;
    while (skip--)
        bdev_io_list_push(&drive.held, bdev_io_list_pop(&drive.held));
    end(bdev_io_list_pop(&drive.held), status);
}

void drive_release(void)
{
    drive.holds = false;
    while (drive.held.first)
        drive_end_one(0, 0);
}
