#include "target/usage/usage.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/log.h"
#include "bdev/lvol.h"
#include "target/objects/record.h"
#include "target/rpc/method.h"
#include "target/rpc/task.h"
#include "target/usage/account.h"
#include "vhost/blk/blk.h"

#define SAVE_PERIOD_NS (10 * NS_PER_S)
#define STOP_TIMEOUT_NS (2 * NS_PER_S)
/* Longer than a month, so that a monthly bill misses nothing. */
#define CLOSED_KEPT_S (45 * 86400)
#define CLOSED_MAX 8192

/* Guards the rest. It comes after the control lock, and is not held over I/O. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct account_list accounts = TAILQ_HEAD_INITIALIZER(accounts);
/* The open accounts whose disks are yet to be restored. */
static struct account_list waiting = TAILQ_HEAD_INITIALIZER(waiting);
static unsigned closed_count;
static const char *folder; /* NULL: nothing is saved */
static bool has_dropped;   /* the file has an account that the list has not */
static uint64_t saves_asked, saves_done;
static int last_failure;
static pthread_t saver;

static bool is_empty(const struct balance *balance)
{
    return !balance->traffic.requests[0] && !balance->traffic.requests[1];
}

static void take_reading(struct account *account)
{
    if (!account->controller)
        return;

    struct traffic reading = meter_read(account->controller->meters);
    for (int way = 0; way < 2; way++) {
        account->now.traffic.requests[way] += reading.requests[way] - account->seen.requests[way];
        account->now.traffic.bytes[way] += reading.bytes[way] - account->seen.bytes[way];
    }
    account->seen = reading;
}

static void drop(struct account *account)
{
    TAILQ_REMOVE(&accounts, account, link);
    closed_count -= account->now.closed != 0;
    has_dropped |= !is_empty(&account->saving);
    free(account);
}

static void drop_expired(void)
{
    uint64_t now = time(NULL);

    for (struct account *account = TAILQ_FIRST(&accounts), *next; account; account = next) {
        next = TAILQ_NEXT(account, link);
        if (account->now.closed && account->now.closed + CLOSED_KEPT_S < now)
            drop(account);
    }
}

/* The one that was closed first has had the longest time to be billed. */
static void make_room(void)
{
    struct account *account, *first = NULL;

    TAILQ_FOREACH (account, &accounts, link)
        if (account->now.closed && (!first || account->now.closed < first->now.closed))
            first = account;
    ASSERT(first);
    log_limited(LOG_LEVEL_WARNING,
                "the usage of the former disk '%s' is dropped, since only %d closed accounts are "
                "kept; drop those that are billed with vhost_forget_usage",
                first->name, CLOSED_MAX);
    drop(first);
}

/* It is on no controller, and is not waiting. */
static void close_account(struct account *account)
{
    if (is_empty(&account->now)) {
        drop(account);
        return;
    }
    if (closed_count >= CLOSED_MAX)
        make_room();
    account->now.closed = MAX((uint64_t)time(NULL), 1);
    closed_count++;
}

/* NULL for a SCSI controller. An encrypted volume is served through a layer that stands for it. */
static const struct bdev *bdev_of(const struct vhost_controller *controller)
{
    const struct bdev *bdev = controller->ops == &vhost_blk_ops ? blk_of(controller)->bdev : NULL;

    return bdev ? bdev_shown(bdev) : NULL;
}

/* A blk disk is also billed by its volume's labels, as far as there is room beside its own. */
static struct labels labels_of(const struct vhost_controller *controller)
{
    const struct bdev *bdev = bdev_of(controller);
    struct labels labels = controller->labels;
    struct label label, own;

    if (!bdev || bdev->ops != &lvol_ops)
        return labels;

    struct labels more = labels_inherited(&lvol_of(bdev)->record.labels);
    for (size_t at = 0; labels_next(&more, &at, &label);)
        if (!labels_find(&labels, label.key, &own))
            labels_set(&labels, label.key, label.value, &(struct error){0});
    return labels;
}

/* The disk may have been replaced or relabelled in the last seconds before a crash. */
static struct account *resume(const struct vhost_controller *controller)
{
    struct account *account;

    TAILQ_FOREACH (account, &waiting, waiting_link)
        if (strcmp(account->name, controller->name) == 0)
            break;
    if (!account)
        return NULL;
    TAILQ_REMOVE(&waiting, account, waiting_link);
    if (uuid_compare(account->disk, controller->disk) == 0 &&
        strcmp(account->labels.text, labels_of(controller).text) == 0)
        return account;
    close_account(account);
    return NULL;
}

static void attach(struct vhost_controller *controller, struct traffic seen)
{
    struct account *account = resume(controller);
    uuid_t id;

    if (!account) {
        account = must_alloc(sizeof(*account));
        uuid_generate_random(id);
        uuid_unparse_lower(id, account->id);
        snprintf(account->name, sizeof(account->name), "%s", controller->name);
        uuid_copy(account->disk, controller->disk);
        account->labels = labels_of(controller);
        account->opened = time(NULL);
        TAILQ_INSERT_TAIL(&accounts, account, link);
    }
    account->controller = controller;
    account->seen = seen;
    controller->account = account;
}

static struct account *detach(struct vhost_controller *controller)
{
    struct account *account = controller->account;

    take_reading(account);
    account->controller = NULL;
    controller->account = NULL;
    return account;
}

static void on_controller(struct vhost_controller *controller, enum controller_event event)
{
    pthread_mutex_lock(&lock);
    if (event == CONTROLLER_CREATED)
        attach(controller, (struct traffic){0});
    else if (event == CONTROLLER_DELETED)
        close_account(detach(controller));
    else
        detach(controller);
    pthread_mutex_unlock(&lock);
}

void usage_relabel(struct vhost_controller *controller)
{
    struct account *account = controller->account;

    if (!account || strcmp(account->labels.text, labels_of(controller).text) == 0)
        return;
    pthread_mutex_lock(&lock);
    struct traffic seen = detach(controller)->seen;
    close_account(account);
    attach(controller, seen);
    pthread_mutex_unlock(&lock);
}

void usage_relabel_users(const struct bdev *bdev)
{
    struct vhost_controller *controller;

    TAILQ_FOREACH (controller, &vhost_controllers, link)
        if (bdev_of(controller) == bdev)
            usage_relabel(controller);
}

/* Gives up the lock while it writes. An idle host writes nothing. */
static int save(void)
{
    const char *where = folder;
    struct account *account;
    bool differs = false;

    drop_expired();
    TAILQ_FOREACH (account, &accounts, link) {
        take_reading(account);
        account->saving = account->now;
        differs |= memcmp(&account->now, &account->saved, sizeof(account->now)) != 0;
    }
    if (!differs && !has_dropped)
        return 0;

    json_t *list = json_array();
    TAILQ_FOREACH (account, &accounts, link)
        if (!is_empty(&account->saving))
            json_array_append_new(list, account_to_file(account, &account->saving));
    has_dropped = false;
    pthread_mutex_unlock(&lock);

    int rc = accounts_write(where, list);
    json_decref(list);
    if (rc < 0 && !last_failure)
        log_error("cannot save the disks' usage in '%s': %s; its figures stand still until then",
                  where, strerror(-rc));
    pthread_mutex_lock(&lock);
    has_dropped |= rc < 0;
    TAILQ_FOREACH (account, &accounts, link)
        if (rc == 0)
            account->saved = account->saving;
    return rc;
}

static void *saver_main(void *unused)
{
    pthread_mutex_lock(&lock);
    while (folder) {
        struct timespec due = timespec_from_ns(clock_ns() + SAVE_PERIOD_NS);

        while (folder && saves_done == saves_asked &&
               pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &due) == 0)
            ;

        uint64_t asked = saves_asked;
        last_failure = folder ? save() : 0;
        saves_done = asked;
        pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* With the lock. Returns -ETIMEDOUT at the deadline. */
static int await_save(uint64_t deadline_ns)
{
    struct timespec deadline = timespec_from_ns(deadline_ns);
    uint64_t wanted = ++saves_asked;

    pthread_cond_broadcast(&changed);
    while (saves_done < wanted)
        if (pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &deadline) == ETIMEDOUT)
            return -ETIMEDOUT;
    return last_failure;
}

/* Their disks were given up while they were missing, or were deleted just before a crash. */
static void close_orphans(void)
{
    for (struct account *account = TAILQ_FIRST(&waiting), *next; account; account = next) {
        next = TAILQ_NEXT(account, waiting_link);
        if (!subject_find(SUBJECT_CONTROLLER, account->name)) {
            TAILQ_REMOVE(&waiting, account, waiting_link);
            close_account(account);
        }
    }
}

int usage_save(struct error *error)
{
    if (!folder)
        return 0;
    pthread_mutex_lock(&lock);
    close_orphans();
    pthread_mutex_unlock(&lock);
    control_keep("state", "usage");

    CONTROL_UNLOCKED("the state folder");
    pthread_mutex_lock(&lock);
    int rc = await_save(clock_ns() + call_timeout_ns);
    pthread_mutex_unlock(&lock);
    return rc < 0 ? fail_for(error, rc, "state_unwritable", "file", folder,
                             "cannot save the disks' usage in '%.400s'", folder)
                  : 0;
}

json_t *usage_describe(void)
{
    json_t *list = json_array();
    struct account *account;

    pthread_mutex_lock(&lock);
    close_orphans();
    TAILQ_FOREACH (account, &accounts, link) {
        take_reading(account);
        json_array_append_new(list,
                              account_describe(account, folder ? &account->saved : &account->now));
    }
    drop_expired(); /* with no state folder, nothing else would */
    pthread_mutex_unlock(&lock);
    return list;
}

int usage_forget(const json_t *ids, struct error *error)
{
    struct account *account, *next;
    int rc = 0;

    pthread_mutex_lock(&lock);
    TAILQ_FOREACH (account, &accounts, link)
        if (!account->now.closed && json_object_get(ids, account->id))
            rc = fail_for(error, -EBUSY, "in_use", "controller", account->name,
                          "account %s is open, since controller '%s' still counts in it",
                          account->id, account->name);
    for (account = TAILQ_FIRST(&accounts); account && rc == 0; account = next) {
        next = TAILQ_NEXT(account, link);
        if (json_object_get(ids, account->id))
            drop(account);
    }
    pthread_mutex_unlock(&lock);
    return rc;
}

int usage_open(const char *state_folder, struct error *error)
{
    int rc = state_folder ? accounts_read(state_folder, &accounts, error) : 0;
    struct account *account;

    TAILQ_FOREACH (account, &accounts, link) {
        closed_count += account->now.closed != 0;
        if (!account->now.closed)
            TAILQ_INSERT_TAIL(&waiting, account, waiting_link);
    }
    vhost_controller_observer = on_controller;
    if (rc < 0 || !state_folder)
        return rc;
    folder = state_folder;
    if ((rc = -pthread_create(&saver, NULL, saver_main, NULL)) < 0) {
        folder = NULL;
        return fail(error, rc, "cannot start the thread that saves the disks' usage");
    }
    pthread_setname_np(saver, "usage");
    return 0;
}

void usage_close(void)
{
    pthread_mutex_lock(&lock);
    bool has_saver = folder,
         is_stuck = folder && await_save(clock_ns() + STOP_TIMEOUT_NS) == -ETIMEDOUT;
    folder = NULL;
    pthread_cond_broadcast(&changed);
    TAILQ_INIT(&waiting);
    for (struct account *account = TAILQ_FIRST(&accounts), *next; account; account = next) {
        next = TAILQ_NEXT(account, link);
        drop(account);
    }
    pthread_mutex_unlock(&lock);
    if (is_stuck)
        pthread_detach(saver);
    else if (has_saver)
        pthread_join(saver, NULL);
}
