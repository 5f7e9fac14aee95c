/*
 * A file of SCSI reservations, and commands on what it held. The first byte says what to repair.
 */
#include <stdio.h>
#include <string.h>

#include "base/crc32c.h"
#include "bdev/backends/memory.h"
#include "tests/fuzz/support/fuzz.h"
#include "vhost/scsi/reservation.h"
#include "vhost/scsi/store.h"

#define UUID_OFFSET 16
#define STATE_OFFSET 32
#define READ_RESERVATIONS 0x5e

static bool ended;

static void on_done(struct scsi_command *command)
{
    ended = true;
}

static void report(struct scsi_port *port, uint8_t action)
{
    static char data[16 * KIB];
    static const bool unthrottle;
    struct scsi_command command = {.cdb = {READ_RESERVATIONS, action, [7] = sizeof(data) >> 8},
                                   .iov = &(struct iovec){data, sizeof(data)},
                                   .iov_count = 1,
                                   .in_bytes = sizeof(data),
                                   .done = on_done,
                                   .io.unthrottle = &unthrottle};

    ended = false;
    scsi_execute(port, 0, 0, &command);
    while (!ended)
        fuzz_turn();
    CHECK(command.result.transferred <= sizeof(data));
}

static void ignore(struct scsi_port *port, enum scsi_change change, unsigned target, unsigned lun)
{
}

static void store_file(struct input *input, const struct bdev *bdev, uint8_t *file)
{
    unsigned repairs = take_number(input, 1);
    size_t bytes = MIN(input->left, 12 * KIB);
    char name[64] = "reservations/";

    take_bytes(input, file, bytes);
    if (repairs & 1)
        memcpy(file + UUID_OFFSET, bdev->uuid, sizeof(uuid_t));
    if (repairs & 2)
        bytes = MIN(STATE_OFFSET + reservations_bytes((void *)(file + STATE_OFFSET)), 12 * KIB);
    if (repairs & 4) {
        uint32_t checksum = crc32c(0, file, bytes);

        memcpy(file + bytes, &checksum, sizeof(checksum));
        bytes += sizeof(checksum);
    }
    uuid_unparse_lower(bdev->uuid, name + strlen(name));
    fuzz_write_file(name, file, bytes);
}

void fuzz_one(struct input *input)
{
    struct bdev_memory_options options = {.name = "disk", .num_blocks = 8, .block_size = 512};
    struct scsi_port port = {.name = "vm", .changed = ignore};
    uint8_t file[16 * KIB] CACHE_ALIGNED = {0};
    struct reservations state = {0};
    struct error error;
    struct bdev *bdev;

    CHECK(scsi_store_is_open() || scsi_store_open(fuzz_path(""), &error) == 0);
    CHECK(bdev_null_create(&options, &bdev, &error) == 0);
    store_file(input, bdev, file);

    int rc = scsi_store_load(bdev, &state, &error);
    CHECK(scsi_port_attach(&port, 0, 0, bdev, (struct scsi_lun_options){0}, &error) == rc);
    if (rc < 0) {
        CHECK(rc == -EBADMSG && state.count == 0);
    } else {
        CHECK(state.count <= REGISTRANTS_MAX && (!state.type || state.holder < state.count));
        CHECK(memcmp(&state, file + STATE_OFFSET, reservations_bytes(&state)) == 0);
        /* The first meets the unit attention. */
        for (unsigned i = 0; i <= 4; i++)
            report(&port, i % 4);
    }
    scsi_port_clear(&port);
}
