#include "vhost/session/holder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "vhost/session/holder_file.h"
#include "vhost/session/state.h"

/* A VM must get its disk even while the state folder hangs. */
#define SAVE_WAIT_NS NS_PER_S

/* Guards the rest. It comes after a controller's lock, and is not held over I/O. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct hold_list holds = TAILQ_HEAD_INITIALIZER(holds);
static const char *folder; /* NULL: holds are not saved */
static uint64_t version, saved_version;
static bool is_saving;

/* It runs while there is something to save, and groups the changes that come meanwhile. */
static void *saver_main(void *unused)
{
    pthread_setname_np(pthread_self(), "holders");
    pthread_mutex_lock(&lock);
    while (folder && saved_version != version) {
        const char *where = folder;
        char *text = holder_file_format(&holds);
        uint64_t saving = version;

        pthread_mutex_unlock(&lock);
        int rc = holder_file_write(where, text);
        free(text);
        if (rc < 0)
            log_input("cannot record which VMs hold their disks, in '%s': %s", where,
                      strerror(-rc));
        pthread_mutex_lock(&lock);
        saved_version = saving;
        pthread_cond_broadcast(&changed);
    }
    is_saving = false;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void save_and_unlock(void)
{
    struct timespec deadline = timespec_from_ns(clock_ns() + SAVE_WAIT_NS);
    uint64_t wanted = ++version;
    pthread_t thread;

    if (folder && !is_saving && (is_saving = pthread_create(&thread, NULL, saver_main, NULL) == 0))
        pthread_detach(thread);
    while (is_saving && saved_version < wanted &&
           pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &deadline) == 0)
        ;
    pthread_mutex_unlock(&lock);
}

static void drop(struct hold *hold)
{
    TAILQ_REMOVE(&holds, hold, link);
    free(hold);
}

/* The next hold of `name` after `hold`, or the first. Drops those whose processes have ended. */
static struct hold *next_of(const char *name, struct hold *hold)
{
    struct hold *next;

    for (hold = hold ? TAILQ_NEXT(hold, link) : TAILQ_FIRST(&holds); hold; hold = next) {
        next = TAILQ_NEXT(hold, link);
        if (strcmp(hold->name, name) != 0)
            continue;
        if (hold->session || !process_has_ended(hold->process))
            return hold;
        drop(hold);
    }
    return NULL;
}

int holders_open(const char *state_folder, struct error *error)
{
    pthread_mutex_lock(&lock);
    int rc = holder_file_read(state_folder, &holds, error);
    for (struct hold *hold = TAILQ_FIRST(&holds), *next; hold; hold = next) {
        next = TAILQ_NEXT(hold, link);
        if (process_has_ended(hold->process))
            drop(hold);
    }
    folder = state_folder;
    pthread_mutex_unlock(&lock);
    return rc;
}

void holders_close(void)
{
    pthread_mutex_lock(&lock);
    folder = NULL;
    for (struct hold *hold = TAILQ_FIRST(&holds), *next; hold; hold = next) {
        next = TAILQ_NEXT(hold, link);
        drop(hold);
    }
    pthread_mutex_unlock(&lock);
}

/* A front end whose process is not known is taken to be the one that was expected. */
static struct hold *find_or_add(struct vhost_session *session)
{
    const struct vhost_controller *controller = session->controller;
    struct hold *found = NULL;

    for (struct hold *hold = NULL; (hold = next_of(controller->name, hold));)
        if (!hold->session && (hold->process.pid == session->peer.pid || !session->peer.pid))
            found = hold;
    if (!found) {
        found = must_alloc(sizeof(*found));
        snprintf(found->name, sizeof(found->name), "%s", controller->name);
        uuid_copy(found->disk, controller->disk);
        found->process = process_identify(session->peer.pid);
        TAILQ_INSERT_TAIL(&holds, found, link);
    }
    found->session = session;
    return found;
}

static const struct hold *other_writer(const struct hold *own)
{
    for (struct hold *hold = NULL; (hold = next_of(own->name, hold));)
        if (hold != own && hold->writes)
            return hold;
    return NULL;
}

int holder_claim(struct vhost_session *session, bool starts_queue, struct error *error)
{
    const struct vhost_controller *controller = session->controller;
    bool can_migrate = controller->features & FEATURE_LOG_ALL;
    bool writes = controller->is_exclusive && (starts_queue || !can_migrate);

    pthread_mutex_lock(&lock);
    bool is_new = !session->hold;
    struct hold *hold = session->hold ?: find_or_add(session);
    const struct hold *other = writes && !hold->writes ? other_writer(hold) : NULL;
    pid_t other_pid = other ? other->process.pid : 0;
    /* Nothing would tell a waiting session that an absent holder has ended. QEMU tries again. */
    bool refuses = other && (!can_migrate || !other->session);
    bool changes = is_new || (writes && !other && !hold->writes);

    hold->writes |= writes && !other;
    session->hold = hold;
    if (refuses) {
        drop(hold);
        session->hold = NULL;
    }
    if (changes && !refuses)
        save_and_unlock();
    else
        pthread_mutex_unlock(&lock);

    if (refuses)
        return fail(error, -EBUSY,
                    "process %d holds its disk, so process %d cannot; two VMs may write to a disk "
                    "only if its controller is 'shared'",
                    other_pid, session->peer.pid);
    if (other && !session->awaits_disk)
        log_input("controller '%s': process %d waits for its disk, until process %d has left or "
                  "migrated",
                  controller->name, session->peer.pid, other_pid);
    if (starts_queue)
        store_relaxed(&session->awaits_disk, !!other);
    return 0;
}

void holder_hand_over(struct vhost_session *session)
{
    store_relaxed(&session->awaits_disk, false);
    if (!session->hold)
        return;
    pthread_mutex_lock(&lock);
    session->hold->writes = false;
    save_and_unlock();
}

bool holder_release(struct vhost_session *session)
{
    struct hold *hold = session->hold;

    store_relaxed(&session->awaits_disk, false);
    session->hold = NULL;
    if (!hold)
        return false;
    pthread_mutex_lock(&lock);
    if (load_relaxed(&session->controller->closing)) {
        hold->session = NULL;
        pthread_mutex_unlock(&lock);
        return false;
    }
    drop(hold);
    save_and_unlock();
    return true;
}

unsigned holders_absent(const char *name, pid_t pids[CONTROLLER_SESSIONS_MAX])
{
    unsigned count = 0;

    pthread_mutex_lock(&lock);
    for (struct hold *hold = NULL; (hold = next_of(name, hold));)
        if (!hold->session && count < CONTROLLER_SESSIONS_MAX)
            pids[count++] = hold->process.pid;
    pthread_mutex_unlock(&lock);
    return count;
}

int holders_check_disk(const struct vhost_controller *controller, struct error *error)
{
    int rc = 0;

    pthread_mutex_lock(&lock);
    for (struct hold *hold = NULL; (hold = next_of(controller->name, hold));)
        if (uuid_compare(hold->disk, controller->disk) != 0)
            rc = fail(error, -EBUSY,
                      "process %d is waiting to reconnect to controller '%s', which had another "
                      "disk; give it that disk, or end that process first",
                      hold->process.pid, controller->name);
    pthread_mutex_unlock(&lock);
    return rc;
}

void holders_forget(const char *name)
{
    bool changes = false;

    pthread_mutex_lock(&lock);
    for (struct hold *hold; (hold = next_of(name, NULL)); changes = true)
        drop(hold);
    if (changes)
        save_and_unlock();
    else
        pthread_mutex_unlock(&lock);
}
