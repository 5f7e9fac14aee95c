/* Setting limits. A bucket never changes: a new one replaces it on each reactor in turn. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/core/qos/gate.h"

#define BYTES_QUANTUM_MIN (4 * KIB)

struct qos_group_list qos_groups = TAILQ_HEAD_INITIALIZER(qos_groups);
static unsigned group_count;
uint64_t qos_changes;

/* Returns the buckets that are to be freed, once no gate has them. */
static struct qos_budget renew(struct qos_budget *budget, const struct qos_settings *settings)
{
    uint64_t now = reactor_read_clock(reactors[0]);
    struct qos_budget retired = {0};

    budget->settings = *settings;
    for (int limit = 0; limit < QOS_LIMITS; limit++) {
        struct bucket *old = budget->buckets[limit];
        bool bytes = limit >= QOS_BYTES;
        uint64_t rate = settings->per_second[limit];
        uint64_t burst = bytes ? settings->burst_bytes : settings->burst_ops;

        ASSERT(MAX(rate, burst) <= (bytes ? QOS_BYTES_MAX : QOS_IOPS_MAX));
        if (old && old->per_second == rate && old->burst == burst)
            continue;
        retired.buckets[limit] = old;
        budget->buckets[limit] =
            rate ? bucket_new(rate, burst, bytes ? BYTES_QUANTUM_MIN : 1, old, now) : NULL;
    }
    return retired;
}

static void free_buckets(struct qos_budget *budget)
{
    for (int limit = 0; limit < QOS_LIMITS; limit++)
        free(budget->buckets[limit]);
}

static void rewire(struct bdev *bdev)
{
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], gate_rewire, bdev);
    counter_add(&qos_changes, 1);
}

void bdev_qos_set(struct bdev *bdev, const struct qos_settings *settings, struct qos_group *group)
{
    if (!bdev->qos) {
        struct bdev_qos *qos = must_alloc(sizeof(*qos) + reactor_count * sizeof(qos->gates[0]));

        for (unsigned i = 0; i < reactor_count; i++)
            qos->gates[i].bdev = bdev;
        store_release(&bdev->qos, qos);
    }

    struct qos_budget retired = renew(&bdev->qos->budget, settings);
    bdev->qos->group = group;
    rewire(bdev);
    free_buckets(&retired);
}

struct qos_settings bdev_qos_settings(const struct bdev *bdev)
{
    return bdev->qos ? bdev->qos->budget.settings : (struct qos_settings){0};
}

struct qos_group *bdev_qos_group(const struct bdev *bdev)
{
    return bdev->qos ? bdev->qos->group : NULL;
}

void bdev_qos_detach(struct bdev *bdev)
{
    if (!bdev->qos)
        return;
    bdev_qos_set(bdev, &(struct qos_settings){0}, NULL); /* a debt may still have a timer */
    free(bdev->qos);
    bdev->qos = NULL;
}

struct qos_group *qos_group_find(const char *name, struct error *error)
{
    struct qos_group *group;

    TAILQ_FOREACH (group, &qos_groups, link)
        if (strcmp(group->name, name) == 0)
            return group;
    if (error)
        error_format(error, -ENODEV, "there is no group '%.140s'; bdev_set_qos_group creates one",
                     name);
    return NULL;
}

struct qos_group *qos_group_create(const char *name, struct error *error)
{
    if (name_check("group", name, error) < 0)
        return NULL;
    if (group_count == QOS_GROUPS_MAX) {
        error_format(error, -ENOSPC, "cannot add group '%s': the limit is %d", name,
                     QOS_GROUPS_MAX);
        return NULL;
    }

    struct qos_group *group = must_alloc(sizeof(*group));
    snprintf(group->name, sizeof(group->name), "%s", name);
    TAILQ_INSERT_TAIL(&qos_groups, group, link);
    group_count++;
    return group;
}

void qos_group_set(struct qos_group *group, const struct qos_settings *settings)
{
    struct qos_budget retired = renew(&group->budget, settings);
    struct bdev *bdev;

    bdev_foreach (bdev)
        if (bdev_qos_group(bdev) == group)
            rewire(bdev);
    free_buckets(&retired);
}

static void group_free(struct qos_group *group)
{
    TAILQ_REMOVE(&qos_groups, group, link);
    group_count--;
    free_buckets(&group->budget);
    free(group);
}

int qos_group_delete(struct qos_group *group, struct error *error)
{
    struct bdev *bdev;

    bdev_foreach (bdev)
        if (bdev_qos_group(bdev) == group)
            return fail(error, -EBUSY, "bdev '%s' is in group '%s'; take it out first", bdev->name,
                        group->name);
    group_free(group);
    return 0;
}

void qos_groups_clear(void)
{
    for (struct qos_group *group = TAILQ_FIRST(&qos_groups), *next; group; group = next) {
        next = TAILQ_NEXT(group, link);
        group_free(group);
    }
}
