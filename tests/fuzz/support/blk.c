#include "vhost/blk/blk.h"

#include "tests/fuzz/support/drive.h"
#include "tests/fuzz/support/guest.h"

void guest_run_blk(struct input *input, bool crashes)
{
    static const struct bdev_limits limits[] = {
        {0},
        {.max_transfer_bytes = 8 * KIB, .max_discard_bytes = 8 * KIB, .max_pieces = 2},
        {.address_alignment = 512, .length_alignment = 512, .max_segments = 4},
        {.joint_alignment = 4096, .boundary_bytes = 16 * KIB, .zeroes_by_writing = true},
    };
    unsigned flags = take_number(input, 1), kind = flags % ARRAY_SIZE(limits);
    struct bdev *bdev = drive_create_part(flags & 4 ? 4096 : 512, limits[kind]);
    struct vhost_blk_options options = {.common = {.name = "vm", .packed_ring = true},
                                        .read_only = flags & 8,
                                        .write_through = flags & 16};
    struct error error;

    drive.forbids_changes = options.read_only;
    drive.may_use = guest_owns;
    /* Even a mere limit on size does, for a block in more segments than a fragment has. */
    drive.may_bounce = kind != 0;
    CHECK(vhost_blk_create(&options, bdev, &error) == 0);

    struct vhost_controller *controller = TAILQ_FIRST(&vhost_controllers);
    guest_run(input, &(struct guest_device){.queues = {{controller, 0}, {controller, 1}},
                                            .queue_count = 2,
                                            .answer_bytes = 1,
                                            .crashes = crashes});
}
