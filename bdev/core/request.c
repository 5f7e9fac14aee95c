#include "bdev/core/request.h"

bool bdev_io_any_in_flight(unsigned reactor_index)
{
    const struct bdev_link *head = &bdev_local_of(reactors[reactor_index])->flight;

    return load_relaxed(&head->next) != head;
}

const char *bdev_op_name(enum bdev_op op)
{
    static const char *const names[BDEV_OPS] = {"read", "write", "flush", "discard",
                                                "write_zeroes"};

    return names[op];
}

void bdev_complete(struct bdev_io *io, int status)
{
    struct bdev_local *local = bdev_local_of(reactor_self);

    io->status = status;
    io->next = NULL;
    *local->last_link = io;
    local->last_link = &io->next;
}

void bdev_complete_cancelled(struct bdev_io *io)
{
    /* It no longer waits at any door, and so counts as in flight until it has gone back up. */
    io->released_ticks = 0;
    bdev_complete(io, -ECANCELED);
}

bool bdev_child_mark(struct bdev_io *child, void *parent)
{
    if (parent && child->op == BDEV_WRITE_ZEROES)
        ((struct bdev_io *)parent)->zeros_written += child->zeros_written;
    return true;
}
