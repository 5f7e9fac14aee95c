/* Waiting out the requests that may have seen a map as it was. */
#include "bdev/lvol/request.h"

bool lvol_on_return(struct bdev_io *io, void *context)
{
    struct lvol_generation *generation = context;

    if (--generation->requests == 0 && unlikely(generation->drained)) {
        event_signal(generation->drained);
        generation->drained = NULL;
    }
    return true;
}

struct drain {
    struct lvol_traffic *traffic;
    struct event done;
};

static void start_generation(void *argument)
{
    struct drain *drain = argument;
    struct lvol_generation *old = &drain->traffic->generations[drain->traffic->current];

    drain->traffic->current ^= 1;
    if (old->requests)
        old->drained = &drain->done;
    else
        event_signal(&drain->done);
}

void lvol_quiesce(struct lvol_store *store)
{
    struct drain drains[REACTORS_MAX];
    unsigned count = reactor_count;

    for (unsigned i = 0; i < count; i++) {
        drains[i] = (struct drain){&store->traffic[i]};
        reactor_call(reactors[i], start_generation, &drains[i]);
    }
    for (unsigned i = 0; i < count; i++)
        reactor_await(&drains[i].done);
}

static void do_nothing(void *unused)
{
}

void lvol_barrier(void)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], do_nothing, NULL);
}
