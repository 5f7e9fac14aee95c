#include "tests/lvol/simulator/operator.h"

#include <stdio.h>
#include <string.h>

struct lvol_store *store;
uint32_t known_clusters;

static struct error error;

void operator_wait(void)
{
    reactor_turn(reactor_self);
    if (!pick(60))
        lvol_want(store, LVOL_WANT_CHECKPOINT);
    if (!pick(3) && lvol_store_step(store) && pick(2))
        lvol_store_step(store);
}

void operator_drain(struct volume *volume)
{
    volume->lvol = NULL;
    for (unsigned turns = 0; volume->requests; turns++) {
        ASSERT(turns < 1000000);
        operator_wait();
    }
}

/* Only a crash, or the one expected refusal, may make an operation fail. */
static bool worked(int rc, int refusal)
{
    if (rc < 0 && rc != refusal && !drive.crashed)
        violate("an operation failed: %s", error.text);
    return rc == 0 && !drive.crashed;
}

static unsigned cluster_blocks(void)
{
    return store->super.cluster_bytes / block_size;
}

static void choose_name(char name[16])
{
    snprintf(name, 16, "v%09lx", pick(BIT(36)));
}

static struct volume *expect_new(unsigned blocks)
{
    for (struct volume *volume = volumes; volume < volumes + VOLUMES_MAX; volume++)
        if (volume->presence == ABSENT) {
            *volume = (struct volume){UNSURE, .blocks = blocks, .next_blocks = blocks};
            choose_name(volume->name);
            model_clear(volume, 0);
            return volume;
        }
    return NULL;
}

static void check_created(struct volume *volume, int rc, int refusal, struct lvol *const *lvol)
{
    if (worked(rc, refusal)) {
        volume->presence = PRESENT;
        volume->lvol = *lvol;
    } else if (!drive.crashed) {
        volume->presence = ABSENT;
    }
}

static void create(struct volume *unused)
{
    struct volume *volume = expect_new(1 + pick(6 * cluster_blocks()));
    struct lvol *lvol;

    if (!volume)
        return;
    volume->thick = !pick(4);
    volume->importing = !volume->thick && !pick(2);

    struct lvol_options options = {
        volume->name, (uint64_t)volume->blocks * block_size,
        (volume->thick ? LVOL_THICK : 0) | (volume->importing ? LVOL_IMPORTING : 0), pick(4),
        .block_size = block_size == drive.bdev.block_size ? 0 : block_size};
    check_created(volume, lvol_create(store, &options, &lvol, &error), volume->thick ? -ENOSPC : 0,
                  &lvol);
}

static struct volume *make_clone(struct volume *source)
{
    struct volume *volume = expect_new(source->blocks);
    struct lvol *lvol;

    if (!volume)
        return NULL;
    model_copy(volume, source);
    check_created(volume,
                  lvol_clone(source->lvol, &(struct lvol_options){volume->name}, &lvol, &error), 0,
                  &lvol);
    return volume;
}

static bool wish_for_snapshot(struct volume *source, struct lvol_snapshot *item)
{
    if (!source->lvol || source->read_only || source->importing || source->shadow ||
        !(source->shadow = expect_new(source->blocks)))
        return false;
    model_copy(source->shadow, source);
    source->shadow->read_only = true;
    *item = (struct lvol_snapshot){source->lvol, source->shadow->name, .thins = !pick(3)};
    source->thick &= !item->thins;
    return true;
}

static void snapshot_or_clone(struct volume *source)
{
    struct volume *sources[2] = {source, &volumes[pick(VOLUMES_MAX)]}, *taken[2];
    struct lvol_snapshot items[2];
    unsigned count = 0;

    if (source->read_only) {
        make_clone(source);
        return;
    }
    while (count < 2 && wish_for_snapshot(sources[count], &items[count]))
        count++;

    int rc = lvol_snapshot_group(items, count, &error);
    for (unsigned i = 0; i < count; i++) {
        taken[i] = sources[i]->shadow;
        sources[i]->shadow = NULL;
        if (worked(rc, -ENOSPC))
            taken[i]->presence = PRESENT;
    }
    for (unsigned i = 0; i < count; i++) {
        if (worked(rc, -ENOSPC))
            model_verify(taken[i], items[i].created, false);
        check_created(taken[i], rc, -ENOSPC, &items[i].created);
    }
}

static void roll_back(struct volume *volume)
{
    struct volume *snapshot = &volumes[pick(VOLUMES_MAX)];
    struct lvol *lvol = volume->lvol;

    for (int tries = 0; tries < 8 && !(snapshot->lvol && snapshot->read_only); tries++)
        snapshot = &volumes[pick(VOLUMES_MAX)];
    if (volume->read_only || !snapshot->lvol || !snapshot->read_only)
        return;
    operator_drain(volume);
    if (model_flush(lvol) < 0 || !model_verify(volume, lvol, false))
        return;
    model_expect(volume, snapshot);

    int rc = lvol_rollback(lvol, snapshot->lvol, &error);
    if (worked(rc, -EINVAL))
        model_copy(volume, snapshot);
    if (!drive.crashed && model_verify(volume, lvol, false))
        volume->lvol = lvol;
}

void operator_delete(struct volume *volume)
{
    struct lvol *lvol = volume->lvol;

    operator_drain(volume);
    volume->presence = UNSURE;
    if (worked(lvol_delete(lvol, &error), 0))
        volume->presence = ABSENT;
}

static void resize(struct volume *volume)
{
    if (volume->read_only)
        return;
    volume->next_blocks = volume->blocks + 1 + pick(2 * cluster_blocks());
    volume->next_blocks = MIN(volume->next_blocks, 8 * cluster_blocks());

    uint64_t size = (uint64_t)volume->next_blocks * block_size;
    if (worked(lvol_resize(volume->lvol, size, &error), -ENOSPC))
        volume->blocks = volume->next_blocks;
    else if (!drive.crashed)
        volume->next_blocks = volume->blocks;
}

static void rename_volume(struct volume *volume)
{
    choose_name(volume->next_name);
    if (worked(lvol_rename(volume->lvol, volume->next_name, &error), 0))
        memcpy(volume->name, volume->next_name, sizeof(volume->name));
}

/* Both make all that was acknowledged durable. */
static void seal(struct volume *volume)
{
    struct lvol *lvol = volume->lvol;

    operator_drain(volume);
    if (!worked(volume->importing ? lvol_finish_import(lvol, &error)
                                  : lvol_set_read_only(lvol, &error),
                0))
        return;
    volume->read_only |= !volume->importing;
    volume->importing = false;
    model_verify(volume, lvol, false);
    volume->lvol = lvol;
}

static void flatten(struct volume *volume)
{
    struct lvol *lvol = volume->lvol;
    struct lvol_flattening flattening = {lvol,
                                         lvol->parent && pick(2) ? LVOL_DECOUPLE : LVOL_INFLATE};

    if (!worked(lvol_flatten_start(&flattening, &error), -ENOSPC))
        return;

    int64_t copied = pick(3) ? lvol_flatten_step(&flattening, &error) : 0;
    if (!worked((int)MIN(copied, 0), -ENOSPC))
        return;
    for (unsigned turns = pick(12); turns > 0; turns--)
        operator_wait();
    if (!worked(lvol_flatten_finish(&flattening, &error), -ENOSPC) ||
        flattening.how != LVOL_INFLATE)
        return;
    if (lvol->parent)
        violate("%s still has a parent", volume->name);
    /* A write from before may yet be refused. */
    operator_drain(volume);
    volume->lvol = lvol;
    volume->thick = true;
}

/* The new parent is a younger copy of the old one, so all contents stay, and the ids change. */
static void reparent(struct volume *volume)
{
    struct volume *twin = NULL;

    for (struct volume *old = volumes; old < volumes + VOLUMES_MAX && !twin; old++)
        if (old->lvol && old->lvol == volume->lvol->parent)
            twin = make_clone(old);
    if (!twin || !twin->lvol)
        return;

    struct lvol *parent = twin->lvol;
    twin->lvol = NULL;
    if (!worked(lvol_set_read_only(parent, &error), 0))
        return;
    twin->read_only = true;
    twin->lvol = parent;
    worked(lvol_reparent(volume->lvol, parent, &error), -ENOSPC);
}

static void grow(struct volume *unused)
{
    uint64_t size = drive.bdev.size + (pick(2) ? 1 + pick(4) : 64) * store->super.cluster_bytes;

    ASSERT(bdev_grow(&drive.bdev, MIN(size, DRIVE_BYTES_MAX), &error) == 0);
    if (worked(lvol_store_grow(store, &error), 0))
        known_clusters = store->catalog.cluster_count;
}

void operator_act(void)
{
    static void (*const actions[])(struct volume *) = {snapshot_or_clone,
                                                       snapshot_or_clone,
                                                       snapshot_or_clone,
                                                       snapshot_or_clone,
                                                       snapshot_or_clone,
                                                       snapshot_or_clone,
                                                       operator_delete,
                                                       operator_delete,
                                                       operator_delete,
                                                       flatten,
                                                       flatten,
                                                       roll_back,
                                                       reparent,
                                                       resize,
                                                       rename_volume,
                                                       seal,
                                                       create,
                                                       grow};
    struct volume *volume = &volumes[pick(VOLUMES_MAX)];

    for (int tries = 0; tries < 8 && !volume->lvol; tries++)
        volume = &volumes[pick(VOLUMES_MAX)];
    if (!volume->lvol)
        create(NULL);
    else if (volume->importing)
        seal(volume);
    else
        actions[pick(ARRAY_SIZE(actions))](volume);
}
