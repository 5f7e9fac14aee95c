#include "bdev/core/children.h"

#include <stdlib.h>

#include "base/control.h"
#include "base/fd_deps.h"
#include "bdev/core/health.h"
#include "bdev/core/io.h"

/* The edges that are no layer's base. Most daemons have none. */
static LIST_HEAD(, bdev_edge) joins;
/* A walk has been at the bdevs whose `mark` is this. No walk gives the lock up. */
static uint64_t walk;

static bool visit(const struct bdev *bdev)
{
    bool is_first = bdev->mark != walk;

    ((struct bdev *)bdev)->mark = walk;
    return is_first;
}

static bool reaches(const struct bdev *bdev, const struct bdev *lower)
{
    const struct bdev_edge *edge;

    if (bdev == lower)
        return true;
    if (visit(bdev))
        bdev_foreach_child (edge, bdev)
            if (reaches(edge->child, lower))
                return true;
    return false;
}

bool bdev_is_on(const struct bdev *bdev, const struct bdev *lower)
{
    walk++;
    return reaches(bdev, lower);
}

int bdev_check_child(const struct bdev *parent, const struct bdev *child, struct error *error)
{
    if (parent && bdev_is_on(child, parent))
        return fail(error, -EINVAL, "bdev '%s' is built on '%s', and so cannot be under it",
                    child->name, parent->name);
    if ((parent ? parent->levels_above : 0) + child->levels_below + 2 > BDEV_HEIGHTS)
        return fail(error, -EINVAL, "cannot build on bdev '%s': a stack holds at most %d bdevs",
                    child->name, BDEV_HEIGHTS);
    return 0;
}

static void raise_levels_below(struct bdev *bdev, unsigned levels)
{
    struct bdev_edge *edge;

    if (levels <= bdev->levels_below)
        return;
    bdev->levels_below = levels;
    bdev_foreach_parent (edge, bdev)
        raise_levels_below(edge->parent, levels + 1);
}

static void raise_levels_above(struct bdev *bdev, unsigned levels)
{
    struct bdev_edge *edge;

    if (levels <= bdev->levels_above)
        return;
    bdev->levels_above = levels;
    bdev_relay_attach(bdev);
    bdev_foreach_child (edge, bdev)
        raise_levels_above(edge->child, levels + 1);
}

static void mark_over_fabric(struct bdev *bdev)
{
    struct bdev_edge *edge;

    if (__atomic_exchange_n(&bdev->over_fabric, true, __ATOMIC_RELAXED))
        return;
    bdev_foreach_parent (edge, bdev)
        mark_over_fabric(edge->parent);
}

/* The health thread reads `children` and `base`. */
static void link_edge(struct bdev_edge *edge, struct bdev *parent, struct bdev *child)
{
    raise_levels_above(child, parent->levels_above + 1);
    raise_levels_below(parent, child->levels_below + 1);
    if (child->on_fabric || child->over_fabric)
        mark_over_fabric(parent);
    bdev_health_lock();
    if (edge->child)
        TAILQ_REMOVE(&edge->child->parents, edge, parent_link);
    else
        TAILQ_INSERT_TAIL(&parent->children, edge, child_link);
    edge->parent = parent;
    edge->child = child;
    TAILQ_INSERT_TAIL(&child->parents, edge, parent_link);
    if (edge == &parent->base_edge)
        store_release(&parent->base, child);
    bdev_health_unlock();
}

static void unlink_edge(struct bdev_edge *edge)
{
    bdev_health_lock();
    TAILQ_REMOVE(&edge->parent->children, edge, child_link);
    TAILQ_REMOVE(&edge->child->parents, edge, parent_link);
    bdev_health_unlock();
    if (edge != &edge->parent->base_edge) {
        LIST_REMOVE(edge, join_link);
        free(edge);
    }
}

static void mark_upward(struct bdev *bdev)
{
    struct bdev_edge *edge;

    if (visit(bdev))
        bdev_foreach_parent (edge, bdev)
            mark_upward(edge->parent);
}

/* After a change under `bdev`. It and all above it go to the end of the registry, in their order.
 */
static void renew_above(struct bdev *bdev)
{
    struct bdev_list moved = TAILQ_HEAD_INITIALIZER(moved);
    struct bdev_user *user;

    walk++;
    mark_upward(bdev);
    for (struct bdev *each = TAILQ_FIRST(&bdevs), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        if (each->mark == walk) {
            TAILQ_REMOVE(&bdevs, each, link);
            TAILQ_INSERT_TAIL(&moved, each, link);
        }
    }
    TAILQ_FOREACH (bdev, &moved, link)
        TAILQ_FOREACH (user, &bdev->users, link)
            bdev_user_update_deps(user);
    TAILQ_CONCAT(&bdevs, &moved, link);
}

void bdev_add_child(struct bdev *parent, struct bdev *child)
{
    struct bdev_edge *edge = must_alloc(sizeof(*edge));

    LIST_INSERT_HEAD(&joins, edge, join_link);
    link_edge(edge, parent, child);
    renew_above(parent);
}

void bdev_drop_child(struct bdev *parent, struct bdev *child)
{
    struct bdev_edge *edge;

    bdev_foreach_child (edge, parent)
        if (edge->child == child && edge != &parent->base_edge) {
            unlink_edge(edge);
            renew_above(parent);
            return;
        }
}

void bdev_edges_attach(struct bdev *bdev)
{
    TAILQ_INIT(&bdev->children);
    TAILQ_INIT(&bdev->parents);
    bdev->base_edge = (struct bdev_edge){0};
    bdev->levels_above = bdev->levels_below = 0;
    if (bdev->base)
        link_edge(&bdev->base_edge, bdev, (struct bdev *)bdev->base);
}

void bdev_edges_detach(struct bdev *bdev)
{
    for (struct bdev_edge *edge = TAILQ_FIRST(&bdev->children), *next; edge; edge = next) {
        next = TAILQ_NEXT(edge, child_link);
        unlink_edge(edge);
    }
    for (struct bdev_edge *edge = TAILQ_FIRST(&bdev->parents), *next; edge; edge = next) {
        struct bdev *parent = edge->parent;

        next = TAILQ_NEXT(edge, parent_link);
        unlink_edge(edge);
        renew_above(parent);
    }
}

void bdev_edges_move(struct bdev *old, struct bdev *successor)
{
    for (struct bdev_edge *edge; (edge = TAILQ_FIRST(&old->parents));)
        link_edge(edge, edge->parent, successor);
    renew_above(successor);
}

static const struct bdev *lowest_under(const struct bdev *bdev)
{
    /* A layer that is not registered has its base, and no edges. */
    while (bdev->base || !TAILQ_EMPTY(&bdev->children))
        bdev = bdev->base ?: TAILQ_FIRST(&bdev->children)->child;
    return bdev;
}

/*
 * First children alone make a forest, in which each bdev has one root. Every other edge joins two
 * of its trees, so the search goes over those edges only, and never over a store's many volumes.
 */
int bdev_claim_lowest(struct bdev *bdev, struct error *error)
{
    const struct bdev *lowest = lowest_under(bdev);
    const struct bdev_edge *edge;
    int rc = control_claim("bdev", lowest->name, error);

    walk++;
    visit(lowest);
    for (bool grown = control_task; grown && rc == 0;) {
        grown = false;
        LIST_FOREACH (edge, &joins, join_link) {
            const struct bdev *a = lowest_under(edge->parent), *b = lowest_under(edge->child);

            if (rc == 0 && (a->mark == walk) != (b->mark == walk)) {
                lowest = a->mark == walk ? b : a;
                grown = visit(lowest);
                rc = control_claim("bdev", lowest->name, error);
            }
        }
    }
    return rc;
}

static void add_deps_under(struct bdev_user *user, const struct bdev *bdev)
{
    const struct bdev_edge *edge;

    if (!visit(bdev) || bdev->ops->survives_without)
        return;
    if (bdev->awaited_fd) {
        user->awaited_fds =
            reallocarray(user->awaited_fds, user->awaited_fd_count + 1, sizeof(*user->awaited_fds));
        ASSERT(user->awaited_fds);
        user->awaited_fds[user->awaited_fd_count++] = bdev->awaited_fd;
        fd_dep_add(user->vms, FD_DEP_AWAITED, bdev->awaited_fd);
    }
    bdev_foreach_child (edge, bdev)
        add_deps_under(user, edge->child);
}

/* The new dependencies come first, since the daemon can be killed between any two steps. */
void bdev_user_update_deps(struct bdev_user *user)
{
    int *old = user->awaited_fds;
    unsigned old_count = user->awaited_fd_count;

    user->awaited_fds = NULL;
    user->awaited_fd_count = 0;
    walk++;
    if (user->vms && user->bdev)
        add_deps_under(user, user->bdev);
    while (old_count)
        fd_dep_remove(user->vms, FD_DEP_AWAITED, old[--old_count]);
    free(old);
}
