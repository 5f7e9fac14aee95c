/* Joins external layers to their sources as those come, and parts them as either goes. */
#include "bdev/lvol/external.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/log.h"
#include "bdev/core/children.h"

struct lvol_external lvol_switching = {UINT64_MAX, .state = LVOL_SOURCE_CHECKING};

static const struct lvol_external *external_of(const struct lvol *lvol)
{
    const struct lvol *layer = lvol->registered ? lvol_external_layer(lvol) : NULL;

    return layer ? layer->own_external : NULL;
}

/* A volume is a parent of its source, for health, claims and the check for connected VMs. */
static void set_edges(struct lvol_store *store)
{
    lvol_foreach (store, lvol) {
        const struct lvol_external *external = external_of(lvol);
        struct bdev *source = external && !external->is_detaching ? external->user.bdev : NULL;

        if (lvol->joined == source)
            continue;
        if (lvol->joined)
            bdev_drop_child(&lvol->bdev, lvol->joined);
        if ((lvol->joined = source))
            bdev_add_child(&lvol->bdev, source);
    }
}

/* A question about extents has a deadline of its own. */
static void await_askers(struct lvol_external *external)
{
    while (__atomic_load_n(&external->askers, __ATOMIC_SEQ_CST))
        poll(NULL, 0, 1);
}

static void stop_reading(struct lvol_external *external)
{
    CONTROL_UNLOCKED("the source of a lazy image");

    lvol_checker_stop(external);
    __atomic_store_n(&external->state, LVOL_SOURCE_ABSENT, __ATOMIC_SEQ_CST);
    lvol_fetches_stop(external);
    await_askers(external);
}

static void drop_hold(struct lvol_external *external)
{
    if (--external->holds)
        return;
    /* Of a source that is absent, and so at once. */
    await_askers(external);
    /* The health thread may have found it through a volume. */
    bdev_health_lock();
    bdev_health_unlock();
    sem_destroy(&external->wake);
    free(external);
}

/* Until there are edges, the source and the store are two stacks, and two tasks can meet here. */
static void detach(struct lvol_external *external)
{
    external->holds++;
    if (external->is_detaching) {
        control_await_clear(&external->is_detaching, "the source of a lazy image");
    } else if (external->user.bdev) {
        external->is_detaching = true;
        if (external->store)
            set_edges(external->store);
        stop_reading(external);
        bdev_close(&external->user);
        external->is_detaching = false;
        control_note_change();
    }
    drop_hold(external);
}

static void on_source_removed(struct bdev_user *user)
{
    detach(container_of(user, struct lvol_external, user));
}

int lvol_check_as_source(const struct lvol_store *store, const struct bdev *source,
                         struct error *error)
{
    const struct bdev_user *user = TAILQ_FIRST(&source->users);

    if (bdev_is_on(source, store->base))
        return fail(error, -EINVAL, "bdev '%s' is on store '%s' itself; clone a snapshot instead",
                    bdev_title(source), store->catalog.name);
    if (source->holds_ciphertext)
        return fail_for(error, -EPERM, "encrypted", "bdev", bdev_title(source),
                        "volume '%s' is encrypted; clone it in its own store, and move the clone",
                        bdev_title(source));
    if (source->shared && !source->read_only)
        return fail(error, -EINVAL, "bdev '%s' is shared, so another daemon could change it",
                    bdev_title(source));
    if (source->block_size > MIN(LVOL_PAGE, BIT(store->part_shift)))
        return fail(error, -EINVAL, "bdev '%s' has blocks of %u bytes, and a volume at most %lu",
                    bdev_title(source), source->block_size, LVOL_PAGE);
    if (user && user->claim != BDEV_CLAIM_READ)
        return fail_for(error, -EBUSY, "in_use", "bdev", bdev_title(source),
                        "bdev '%s' is claimed by %s, which could change it", bdev_title(source),
                        user->name);
    return 0;
}

int lvol_check_not_source(const struct lvol *lvol, const char *doing, struct error *error)
{
    const struct bdev_user *user;

    if (lvol->registered)
        TAILQ_FOREACH (user, &lvol->bdev.users, link)
            if (user->removed == on_source_removed)
                return fail_for(
                    error, -EBUSY, "in_use", "bdev", lvol->bdev.alias,
                    "volume '%s' cannot %s while it is the source of %s; inflate that first",
                    lvol->bdev.alias, doing, user->name);
    return 0;
}

static int attach(struct lvol_external *external, struct bdev *source, struct error *error)
{
    struct lvol_store *store = external->store;
    int rc = lvol_check_as_source(store, source, error);

    lvol_foreach (store, lvol)
        if (rc == 0 && external_of(lvol) == external)
            rc = lvol_check_source_fits(lvol, source, error);
    snprintf(external->user_name, sizeof(external->user_name), "a clone in store '%s'",
             store->catalog.name);
    if (rc < 0 || (rc = bdev_open(source, &external->user, error)) < 0)
        return rc;

    const struct bdev *lowest = source;
    while (lowest->base && !lowest->on_volume)
        lowest = lowest->base;
    external->renewals = &lowest->renewals;
    lvol_fetches_start(external);
    store_release(&external->state, LVOL_SOURCE_CHECKING);
    if ((rc = lvol_checker_start(external)) == 0)
        return 0;
    store_release(&external->state, LVOL_SOURCE_ABSENT);
    bdev_pool_free(&external->pool);
    bdev_close(&external->user);
    return fail(error, rc, "cannot start a thread");
}

int lvol_check_source_fits(const struct lvol *lvol, const struct bdev *source, struct error *error)
{
    if (source->block_size > lvol->bdev.block_size)
        return fail(error, -EINVAL, "bdev '%s' has larger blocks than volume '%s'",
                    bdev_title(source), lvol->bdev.alias);
    return bdev_check_child(&lvol->bdev, source, error);
}

static void look_for_sources(struct lvol_store *store)
{
    char uuid[UUID_STR_LEN];
    struct error error;

    /* A manual reactor has no threads to check a source with. */
    if (reactor_self || store->is_closing)
        return;
    store->has_refused_source = false;
    lvol_foreach (store, layer) {
        struct lvol_external *external = layer->own_external;

        /* A crash can leave one with no clones, which must not keep writers from the bdev. */
        if (!external || external->user.bdev || !layer->children)
            continue;
        external->id = layer->record.source;
        uuid_unparse_lower(external->id.uuid, uuid);

        struct bdev *source = bdev_find(uuid, NULL);
        bool is_refused = source && attach(external, source, &error) < 0;
        if (!external->user.bdev)
            store_release(&external->state, LVOL_SOURCE_ABSENT);
        if (is_refused && !external->was_refused)
            log_limited(LOG_LEVEL_ERROR, "store '%s' cannot read from the source of its clones: %s",
                        store->catalog.name, error.text);
        external->was_refused = is_refused;
        store->has_refused_source |= is_refused;
    }
}

void lvol_link_sources(struct lvol_store *store)
{
    if (!store->has_had_sources)
        return;
    if (store->link.tqe_prev && !store->is_closing) {
        look_for_sources(store);
        set_edges(store);
    }
    for (struct lvol_external *external; (external = store->retired);) {
        store->retired = external->next_retired;
        detach(external);
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the list's hold has outlasted detach() */
        drop_hold(external);
    }
}

void lvol_offer_source(const struct bdev *bdev)
{
    struct lvol_store *store;

    TAILQ_FOREACH (store, &lvol_stores, link) {
        if (!store->has_had_sources)
            continue;
        lvol_foreach (store, layer)
            if (layer->own_external && uuid_compare(layer->record.source.uuid, bdev->uuid) == 0) {
                look_for_sources(store);
                set_edges(store);
                break;
            }
    }
}

void lvol_retry_sources(void)
{
    struct lvol_store *store;

    TAILQ_FOREACH (store, &lvol_stores, link)
        if (store->has_refused_source && !store->is_closing) {
            look_for_sources(store);
            set_edges(store);
        }
}

int lvol_external_new(struct lvol *layer)
{
    struct lvol_external *external = layer->own_external = calloc(1, sizeof(*external));

    if (!external)
        return -ENOMEM;
    external->size = layer->record.size;
    memcpy(external->name, layer->record.name, sizeof(external->name));
    external->user = (struct bdev_user){external->user_name, BDEV_CLAIM_READ, on_source_removed};
    external->store = layer->store;
    external->holds = 1;
    sem_init(&external->wake, 0, 0);
    layer->store->has_had_sources = true;
    return 0;
}

void lvol_external_retire(struct lvol *layer)
{
    struct lvol_external *external = layer->own_external;

    external->store = NULL;
    external->next_retired = layer->store->retired;
    layer->store->retired = external;
}

const struct lvol *lvol_external_layer(const struct lvol *lvol)
{
    if (!lvol->store->has_had_sources)
        return NULL;
    while (lvol->parent)
        lvol = lvol->parent;
    return lvol->own_external ? lvol : NULL;
}

enum lvol_source_state lvol_source_state(const struct lvol *lvol)
{
    const struct lvol_external *external = load_acquire(&lvol->external);

    return external ? load_acquire(&external->state) : LVOL_SOURCE_GOOD;
}
