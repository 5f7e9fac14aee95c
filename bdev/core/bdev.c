#include "bdev/core/bdev.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/log.h"
#include "bdev/core/children.h"
#include "bdev/core/qos.h"
#include "bdev/core/qos/share.h"
#include "bdev/core/splitter.h"

#define BLOCK_SIZE_MIN 512
#define BLOCK_SIZE_MAX 65536

struct bdev_observer bdev_observer;
static unsigned bdev_count;
static struct bdev_module *modules;
/* Trees for tsearch(), whose keys are those fields of the bdevs. */
static void *names, *aliases, *uuids;

/* Guests know their disks by UUIDs derived from this one. It must never change. */
UUID_DEFINE(uuid_namespace, 0x5c, 0x1e, 0x7b, 0x42, 0x9a, 0x63, 0x4d, 0x0f, 0xb1, 0x57, 0x26, 0xe8,
            0xd4, 0x90, 0x3a, 0xc5);

void bdev_module_register(struct bdev_module *module)
{
    module->next = modules;
    modules = module;
}

void bdevs_start(void)
{
    bdev_io_start();
    for (const struct bdev_module *module = modules; module; module = module->next)
        if (module->start)
            module->start();
    splitter_start();
    bdev_health_start();
}

void bdevs_stop(void)
{
    for (const struct bdev_module *module = modules; module; module = module->next)
        if (module->before_stop)
            module->before_stop();
    /* The oldest is on no other. A layer's bdevs are the layer's to remove, when its base goes. */
    while (!TAILQ_EMPTY(&bdevs))
        bdev_remove(TAILQ_FIRST(&bdevs));
    for (const struct bdev_module *module = modules; module; module = module->next)
        if (module->stop)
            module->stop();
    qos_groups_clear();
    bdev_health_stop();
    splitter_stop();
    bdev_io_stop();
}

static int compare_text(const void *a, const void *b)
{
    return strcmp(a, b);
}

static int compare_uuids(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(uuid_t));
}

static struct bdev *look_up(void *const *tree, const void *key, comparison_fn_t compare,
                            size_t field)
{
    char **node = tfind(key, tree, compare);

    return node ? (struct bdev *)(*node - field) : NULL;
}

static struct bdev *find_by_uuid(const uuid_t uuid)
{
    return look_up(&uuids, uuid, compare_uuids, offsetof(struct bdev, uuid));
}

static struct bdev *find_by_alias(const char *alias)
{
    return look_up(&aliases, alias, compare_text, offsetof(struct bdev, alias));
}

static void list_alias(struct bdev *bdev)
{
    if (bdev->alias[0])
        ASSERT(tsearch(bdev->alias, &aliases, compare_text));
}

/* A damaged store can have two volumes of one name. Only the first is found by it. */
static void unlist_alias(struct bdev *bdev)
{
    if (bdev->alias[0] && find_by_alias(bdev->alias) == bdev)
        tdelete(bdev->alias, &aliases, compare_text);
}

void bdev_set_alias(struct bdev *bdev, const char *alias)
{
    unlist_alias(bdev);
    snprintf(bdev->alias, sizeof(bdev->alias), "%s", alias);
    if (find_by_uuid(bdev->uuid) == bdev)
        list_alias(bdev);
}

static void tell(struct bdev *bdev, enum bdev_change change)
{
    if (bdev_observer.changed)
        bdev_observer.changed(bdev, change);
}

static void list_names(struct bdev *bdev)
{
    ASSERT(tsearch(bdev->name, &names, compare_text) && tsearch(bdev->uuid, &uuids, compare_uuids));
}

static void unlist_names(struct bdev *bdev)
{
    tdelete(bdev->name, &names, compare_text);
    tdelete(bdev->uuid, &uuids, compare_uuids);
}

void bdev_exchange_names(struct bdev *a, struct bdev *b)
{
    char name[NAME_BYTES];
    uuid_t uuid;

    unlist_names(a);
    unlist_names(b);
    bdev_health_lock();
    memcpy(name, a->name, NAME_BYTES);
    memcpy(a->name, b->name, NAME_BYTES);
    memcpy(b->name, name, NAME_BYTES);
    uuid_copy(uuid, a->uuid);
    uuid_copy(a->uuid, b->uuid);
    uuid_copy(b->uuid, uuid);
    bdev_health_unlock();
    list_names(a);
    list_names(b);
    tell(a, BDEV_HANDED_OVER);
    tell(b, BDEV_HANDED_OVER);
}

int bdev_claim(struct bdev *bdev, struct error *error)
{
    int rc = bdev_claim_lowest(bdev, error);

    if (rc == 0)
        tell(bdev, BDEV_CLAIMED);
    return rc;
}

struct bdev *bdev_find(const char *name, struct error *error)
{
    struct bdev *bdev =
        look_up(&names, name, compare_text, offsetof(struct bdev, name)) ?: find_by_alias(name);
    uuid_t uuid;

    if (!bdev && uuid_parse(name, uuid) == 0)
        bdev = find_by_uuid(uuid);
    if (!error)
        return bdev;
    if (!bdev)
        fail_for(error, -ENODEV, "not_found", "bdev", name,
                 "there is no bdev '%.140s'; bdev_get_bdevs lists them", name);
    return bdev && bdev_claim(bdev, error) == 0 ? bdev : NULL;
}

static int check_name(const char *name, const struct bdev *bdev, struct error *error)
{
    int rc = name_check("bdev", name, error);

    if (rc < 0)
        return rc;
    if (bdev_find(name, NULL))
        return fail_for(error, -EEXIST, "exists", "bdev", name,
                        "there is already a bdev '%s'; choose another name", name);
    if (bdev_count == BDEVS_MAX)
        return fail_for(error, -ENOSPC, "limit", "bdev", name,
                        "cannot add bdev '%s': the limit is %d bdevs", name, BDEVS_MAX);
    if (bdev_observer.check_name && (rc = bdev_observer.check_name(name, bdev, error)) < 0)
        return rc;
    /* A layer is covered by the claim on its base. */
    return bdev && bdev->base ? 0 : control_claim("bdev", name, error);
}

int bdev_check_name(const char *name, struct error *error)
{
    return check_name(name, NULL, error);
}

int bdev_check_block_size(uint64_t block_size, struct error *error)
{
    if (!is_power_of_two(block_size) || block_size < BLOCK_SIZE_MIN || block_size > BLOCK_SIZE_MAX)
        return fail(error, -EINVAL, "block_size %lu is not a power of two from %d to %d",
                    block_size, BLOCK_SIZE_MIN, BLOCK_SIZE_MAX);
    return 0;
}

int bdev_inherit(struct bdev *layer, const struct bdev *base, struct error *error)
{
    if (bdev_check_child(NULL, base, error) < 0)
        return error->code;
    layer->height = base->height + 1;
    layer->block_size = base->block_size;
    layer->physical_block_size = base->physical_block_size;
    layer->discard_bytes = base->discard_bytes;
    layer->shared = base->shared;
    layer->numa_nodes = base->numa_nodes;
    layer->read_only = base->read_only;
    layer->on_volume = base->on_volume;
    layer->remote = base->remote;
    layer->leaves_no_orphans = base->leaves_no_orphans;
    layer->on_fabric = base->on_fabric;
    layer->base = base;
    return 0;
}

static int check_size(const struct bdev *bdev, const char *name, uint64_t size, struct error *error)
{
    if (size == 0 || size > BDEV_SIZE_MAX || size % bdev->block_size)
        return fail(error, -EINVAL,
                    "bdev '%s' cannot have %lu bytes: it takes whole blocks of %u bytes, up to "
                    "1 EiB",
                    name, size, bdev->block_size);
    return 0;
}

static int check_geometry(const struct bdev *bdev, const char *name, struct error *error)
{
    uint32_t physical = bdev->physical_block_size;
    int rc = bdev_check_block_size(bdev->block_size, error);

    if (rc < 0)
        return rc;
    if (!is_power_of_two(physical) || physical < bdev->block_size || physical > MIB)
        return fail(error, -EINVAL,
                    "physical_block_size %u is not a power of two from block_size (%u) to 1 MiB",
                    physical, bdev->block_size);
    return check_size(bdev, name, bdev->size, error);
}

void bdev_choose_uuid(const char *kind, const char *name, const uuid_t wanted, uuid_t chosen)
{
    char seed[NAME_BYTES + 32];

    if (wanted && !uuid_is_null(wanted))
        uuid_copy(chosen, wanted);
    else
        uuid_generate_sha1(chosen, uuid_namespace, seed,
                           snprintf(seed, sizeof(seed), "%s/%s", kind, name));
}

static int choose_uuid(struct bdev *bdev, const char *name, const uuid_t uuid, struct error *error)
{
    bdev_choose_uuid(bdev->ops->kind, name, uuid, bdev->uuid);

    struct bdev *twin = find_by_uuid(bdev->uuid);
    if (twin)
        return fail(error, -EEXIST, "bdev '%s' already has the uuid that '%s' would get",
                    twin->name, name);
    return 0;
}

int bdev_register(struct bdev *bdev, const char *name, const uuid_t uuid, struct error *error)
{
    int rc;

    if (!bdev->physical_block_size)
        bdev->physical_block_size = bdev->block_size;
    bdev->discard_bytes = MAX(bdev->discard_bytes, bdev->physical_block_size);
    if ((rc = check_name(name, bdev, error)) < 0 || (rc = check_geometry(bdev, name, error)) < 0 ||
        (rc = choose_uuid(bdev, name, uuid, error)) < 0)
        return rc;

    bdev->stats = pages_alloc(reactor_count * sizeof(*bdev->stats));
    if (!bdev->stats)
        return fail(error, -ENOMEM, "no memory is left for bdev '%s'", name);
    splitter_attach(bdev);
    share_attach(bdev);
    snprintf(bdev->name, sizeof(bdev->name), "%s", name);
    bdev_edges_attach(bdev);
    bdev_health_attach(bdev);
    TAILQ_INIT(&bdev->users);
    TAILQ_INIT(&bdev->passive_users);
    TAILQ_INSERT_TAIL(&bdevs, bdev, link);
    list_names(bdev);
    list_alias(bdev);
    bdev_count++;
    tell(bdev, BDEV_ADDED);
    return 0;
}

static int check_no_vm(const struct bdev *bdev, struct error *error)
{
    const char *name = bdev_title(bdev);
    const struct bdev_user *user;

    TAILQ_FOREACH (user, &bdev->users, link)
        if (user->vms && user->vms->count(user->vms))
            return fail_for(error, -EBUSY, "vm_connected", "bdev", name,
                            "a VM is connected to %s, and would lose its disk '%s'; stop the VM "
                            "or detach the disk first, or give 'force'",
                            user->name, name);
    return 0;
}

/* Whether the parent keeps a child that is not built on `going`, and would get by with that. */
static bool survives(const struct bdev_edge *edge, const struct bdev *going)
{
    const struct bdev *parent = edge->parent;
    const struct bdev_edge *other;

    if (!parent->ops->survives_without || !parent->ops->survives_without(parent, edge->child))
        return false;
    bdev_foreach_child (other, parent)
        if (other != edge && bdev_is_on(other->child, going))
            return false;
    return true;
}

static int check_no_vm_above(const struct bdev *bdev, const struct bdev *going, struct error *error)
{
    const struct bdev_edge *edge;
    int rc = check_no_vm(bdev, error);

    bdev_foreach_parent (edge, bdev)
        if (rc == 0 && !survives(edge, going))
            rc = check_no_vm_above(edge->parent, going, error);
    return rc;
}

int bdev_check_no_vm(const struct bdev *bdev, bool force, struct error *error)
{
    return force ? 0 : check_no_vm_above(bdev, bdev, error);
}

void bdev_evict_users(struct bdev *bdev)
{
    struct bdev_user *user;

    tell(bdev, BDEV_EVICTING);
    while ((user = TAILQ_FIRST(&bdev->passive_users) ?: TAILQ_FIRST(&bdev->users))) {
        log_info("bdev '%s' is being taken from %s", bdev->name, user->name);
        user->removed(user);
        ASSERT(TAILQ_FIRST(&bdev->passive_users) != user && TAILQ_FIRST(&bdev->users) != user);
    }
}

void bdev_remove(struct bdev *bdev)
{
    bdev_evict_users(bdev);
    TAILQ_REMOVE(&bdevs, bdev, link);
    unlist_names(bdev);
    unlist_alias(bdev);
    bdev_count--;
    tell(bdev, BDEV_REMOVED);
    bdev_edges_detach(bdev);
    bdev_health_detach(bdev);
    bdev_relay_detach(bdev);
    ASSERT(!bdev->diverted);
    free(bdev->diversions);
    bdev->diversions = NULL;
    bdev_qos_detach(bdev);
    share_detach(bdev);
    splitter_detach(bdev);
    pages_free(bdev->stats, reactor_count * sizeof(*bdev->stats));
    bdev->ops->destroy(bdev);
}

int bdev_grow(struct bdev *bdev, uint64_t size, struct error *error)
{
    struct bdev_user *user;

    if (size < bdev->size)
        return fail(
            error, -EINVAL,
            "bdev '%s' cannot shrink from %lu to %lu bytes: a guest's data would be cut off",
            bdev->name, bdev->size, size);
    int rc = check_size(bdev, bdev->name, size, error);
    if (rc < 0 || size == bdev->size)
        return rc;

    log_info("bdev '%s' grows from %lu to %lu bytes", bdev->name, bdev->size, size);
    store_release(&bdev->size, size);
    tell(bdev, BDEV_GROWN);
    TAILQ_FOREACH (user, &bdev->users, link)
        if (user->resized)
            user->resized(user);
    return 0;
}

static struct bdev_users *list_of(const struct bdev_user *user)
{
    return user->claim == BDEV_CLAIM_NONE ? &user->bdev->passive_users : &user->bdev->users;
}

int bdev_open(struct bdev *bdev, struct bdev_user *user, struct error *error)
{
    struct bdev_user *other = user->claim == BDEV_CLAIM_NONE ? NULL : TAILQ_FIRST(&bdev->users);

    ASSERT(!user->bdev);
    if (bdev->holds_ciphertext && !user->for_ciphertext &&
        (user->vms || user->claim == BDEV_CLAIM_EXCLUSIVE || user->claim == BDEV_CLAIM_SHARED))
        return fail_for(error, -EPERM, "encrypted", "bdev", bdev_title(bdev),
                        "volume '%s' is encrypted, and %s would write past the cipher; open it "
                        "with bdev_luks_create, and use that bdev",
                        bdev_title(bdev), user->name);
    if (other && (user->claim == BDEV_CLAIM_EXCLUSIVE || other->claim != user->claim))
        return fail_for(error, -EBUSY, "in_use", "bdev", bdev_shown(bdev)->name,
                        "bdev '%s' is claimed by %s; delete that first", bdev_shown(bdev)->name,
                        other->name);
    log_detail(LOG_TOPIC_BDEV, "bdev '%s' is opened by %s", bdev->name, user->name);
    user->bdev = bdev;
    bdev->was_opened = true;
    TAILQ_INSERT_TAIL(list_of(user), user, link);
    bdev_user_update_deps(user);
    return 0;
}

void bdev_close(struct bdev_user *user)
{
    if (!user->bdev)
        return;
    log_detail(LOG_TOPIC_BDEV, "bdev '%s' is closed by %s", user->bdev->name, user->name);
    TAILQ_REMOVE(list_of(user), user, link);
    user->bdev = NULL;
    bdev_user_update_deps(user);
}

void bdev_move_users(struct bdev *old, struct bdev *successor)
{
    struct bdev_user *user;

    successor->was_opened |= old->was_opened;
    TAILQ_CONCAT(&successor->users, &old->users, link);
    TAILQ_FOREACH (user, &successor->users, link)
        store_release(&user->bdev, successor);
    bdev_edges_move(old, successor);
    TAILQ_FOREACH (user, &successor->users, link)
        user->replaced(user);
    tell(old, BDEV_HANDED_OVER);
    tell(successor, BDEV_HANDED_OVER);
}
