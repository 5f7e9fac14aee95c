#include "bdev/core/cancel.h"

#include "base/clock.h"

#define OVERDUE_NS NS_PER_S

static LIST_HEAD(, bdev_holder) CACHE_ALIGNED holders[REACTORS_MAX];

void bdev_holder_add(struct bdev_holder *holder)
{
    LIST_INSERT_HEAD(&holders[reactor_self->index], holder, link);
}

void bdev_holder_remove(struct bdev_holder *holder)
{
    LIST_REMOVE(holder, link);
}

bool bdev_io_is_overdue(const struct bdev_io *io)
{
    return bdev_io_waited(io, reactor_self->now) > ticks_from_ns(OVERDUE_NS);
}

bool bdev_is_stuck(struct bdev_span requests)
{
    struct bdev_holder *holder;

    LIST_FOREACH (holder, &holders[reactor_self->index], link)
        if (holder->is_stuck(holder, requests))
            return true;
    return false;
}

void bdev_cut_off(struct bdev_span requests)
{
    for (struct bdev_holder *holder = LIST_FIRST(&holders[reactor_self->index]), *next; holder;
         holder = next) {
        next = LIST_NEXT(holder, link);
        holder->cut_off(holder, requests);
    }
}

struct bdev_io_list bdev_io_list_extract(struct bdev_io_list *list, struct bdev_span requests)
{
    struct bdev_io_list all = *list, extracted = {0};

    *list = (struct bdev_io_list){0};
    for (struct bdev_io *io; (io = bdev_io_list_pop(&all));)
        bdev_io_list_push(bdev_span_has(requests, io) ? &extracted : list, io);
    return extracted;
}

static bool backlog_is_stuck(struct bdev_holder *holder, struct bdev_span requests)
{
    const struct bdev_backlog *backlog = container_of(holder, struct bdev_backlog, holder);

    for (const struct bdev_io *io = backlog->waiting.first; io; io = io->next)
        if (bdev_span_has(requests, io) && bdev_io_is_overdue(io))
            return true;
    return false;
}

static void backlog_cut_off(struct bdev_holder *holder, struct bdev_span requests)
{
    struct bdev_backlog *backlog = container_of(holder, struct bdev_backlog, holder);
    struct bdev_io_list cut = bdev_io_list_extract(&backlog->waiting, requests);

    if (!backlog->waiting.first)
        bdev_holder_remove(holder);
    for (struct bdev_io *io; (io = bdev_io_list_pop(&cut));)
        backlog->cancel(io);
}

void bdev_backlog_push(struct bdev_backlog *backlog, struct bdev_io *io)
{
    if (!backlog->waiting.first) {
        backlog->holder.is_stuck = backlog_is_stuck;
        backlog->holder.cut_off = backlog_cut_off;
        bdev_holder_add(&backlog->holder);
    }
    bdev_io_list_push(&backlog->waiting, io);
}

struct bdev_io *bdev_backlog_pop(struct bdev_backlog *backlog)
{
    struct bdev_io *io = bdev_io_list_pop(&backlog->waiting);

    if (!backlog->waiting.first)
        bdev_holder_remove(&backlog->holder);
    return io;
}
