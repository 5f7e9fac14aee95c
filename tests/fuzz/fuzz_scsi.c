/* virtio-scsi's three kinds of queue, and SCSI commands from two initiators to a shared disk. */
#include "bdev/backends/memory.h"
#include "tests/fuzz/support/drive.h"
#include "tests/fuzz/support/guest.h"
#include "vhost/scsi/virtio/controller.h"

#define REQUEST_QUEUE 2

static struct vhost_scsi *first, *second;
static struct bdev *spare;

static struct vhost_scsi *create(const char *name, struct bdev *bdev, struct scsi_lun_options lun)
{
    struct error error;

    CHECK(vhost_scsi_create(&(struct vhost_controller_options){.name = name, .packed_ring = true},
                            false, &error) == 0);

    struct vhost_scsi *scsi = scsi_of(vhost_controller_find(name, &error));
    CHECK(scsi_port_attach(&scsi->port, 0, 0, bdev, lun, &error) == 0);
    return scsi;
}

/* A second LUN, of more than 2^32 blocks, grows, comes and goes. */
static void operate(unsigned choice)
{
    struct scsi_lun *lun = scsi_find_lun(scsi_find_target(&first->port, 0), 1);
    struct error error;

    if (choice & 1)
        CHECK(bdev_grow(spare, spare->size + MIB, &error) == 0);
    else if (lun)
        scsi_port_detach(lun);
    else
        CHECK(scsi_port_attach(&first->port, 0, 1, spare, (struct scsi_lun_options){0}, &error) ==
              0);
}

void fuzz_one(struct input *input)
{
    unsigned flags = take_number(input, 1);
    struct bdev *bdev = drive_create_part(flags & 2 ? 4096 : 512, (struct bdev_limits){0});
    struct scsi_lun_options lun = {
        .shared = true, .read_only = flags & 4, .write_through = flags & 8};
    struct bdev_memory_options huge = {.name = "spare", .num_blocks = BIT(33), .block_size = 512};
    struct error error;

    drive.forbids_changes = lun.read_only;
    CHECK(bdev_null_create(&huge, &spare, &error) == 0);
    first = create("first", bdev, lun);
    second = create("second", bdev, lun);

    first->controller.session_count = 1; /* or it would be told of no events */
    guest_run(input, &(struct guest_device){.queues = {{&first->controller, REQUEST_QUEUE},
                                                       {&second->controller, REQUEST_QUEUE},
                                                       {&first->controller, SCSI_CONTROL_QUEUE},
                                                       {&first->controller, SCSI_EVENT_QUEUE}},
                                            .queue_count = 4,
                                            .answer_bytes = sizeof(struct virtio_scsi_cmd_resp),
                                            .crashes = true,
                                            .operate = operate});
    first->controller.session_count = 0;
}
