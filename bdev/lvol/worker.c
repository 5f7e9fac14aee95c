/* A store's lock, and the thread that works under it between the control calls. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/log.h"
#include "bdev/lvol/external.h"
#include "bdev/lvol/writer.h"

/* When nothing asks for a checkpoint. With a memory log, it is put off while first writes go on. */
#define CHECKPOINT_DELAY_MS 1000
#define CHECKPOINT_DELAYS_MAX 5
#define REST_MS_MAX 100
/* Freed clusters are cleared in steps, whose size is fitted to this time. */
#define CLEAR_STEP_NS (5 * NS_PER_MS)
#define CLEAR_BYTES_MIN (64 * KIB)
#define CLEAR_BYTES_MAX (16 * MIB)
#define CLEAR_REST_MS_MAX 1000

void lvol_lock(struct lvol_store *store)
{
    CONTROL_UNLOCKED("its store's storage");
    pthread_mutex_lock(&store->mutex);
    for (uint64_t ticket = store->next_ticket++; ticket != store->serving;)
        pthread_cond_wait(&store->turn_changed, &store->mutex);
    pthread_mutex_unlock(&store->mutex);
}

static void explain(const struct lvol_store *store, int rc, struct error *error)
{
    const char *name = store->catalog.name, *base = store->base->name;

    if (store->read_only)
        error_format(error, rc, "store '%s' is open read-only", name);
    else if (load_relaxed(&store->failed))
        fail_for(
            error, rc, "store_failed", "store", name,
            "store '%s' has failed after an error of bdev '%s'; repair that, and open it again "
            "with bdev_lvol_close_lvstore and bdev_examine",
            name, base);
    else if (rc == -ENOSPC)
        fail_for(error, rc, "store_full", "store", name, "store '%s' has run out of space", name);
    else if (rc == -ENOMEM)
        error_format(error, rc, "the daemon has too little memory left for store '%s'", name);
    else if (rc == -EMLINK)
        error_format(error, -ENOSPC, "store '%s' has reached its limit of volumes and snapshots",
                     name);
    else
        error_format(error, rc, "store '%s': a request to bdev '%s' failed", name, base);
}

int lvol_unlock(struct lvol_store *store, int rc, struct error *error)
{
    if (rc < 0 && error && !error->code)
        explain(store, rc, error);
    pthread_mutex_lock(&store->mutex);
    store->serving++;
    pthread_cond_broadcast(&store->turn_changed);
    pthread_mutex_unlock(&store->mutex);
    return rc < 0 && error ? error->code : rc;
}

int lvol_begin(struct lvol_store *store, struct error *error)
{
    lvol_lock(store);
    error->code = 0;

    int rc = lvol_prepare_change(store);
    if (rc < 0)
        return lvol_unlock(store, rc, error);
    return (rc = lvol_pause(store)) < 0 ? lvol_end(store, rc, error) : 0;
}

int lvol_check_changeable(struct lvol_store *store, struct error *error)
{
    lvol_lock(store);
    error->code = 0;
    return lvol_unlock(store, lvol_prepare_change(store), error);
}

int lvol_end(struct lvol_store *store, int rc, struct error *error)
{
    lvol_resume(store);
    lvol_wake_worker(store);
    rc = lvol_unlock(store, rc, error);
    lvol_link_sources(store);
    return rc;
}

void lvol_wake_worker(struct lvol_store *store)
{
    if (store->wake_fd >= 0)
        eventfd_write(store->wake_fd, 1);
}

void lvol_want(struct lvol_store *store, enum lvol_want want)
{
    if (!(load_relaxed(&store->wanted) & want) &&
        !(__atomic_fetch_or(&store->wanted, want, __ATOMIC_RELAXED) & want))
        lvol_wake_worker(store);
}

/* The writer's later requests are not lost: whoever serves this one then looks at its state. */
static bool take_want(struct lvol_store *store, enum lvol_want want)
{
    return __atomic_fetch_and(&store->wanted, ~want, __ATOMIC_RELAXED) & want;
}

struct delivery {
    struct lvol_writer *writer;
    unsigned count;
    uint32_t *leaves[LVOL_SPARE_LEAVES];
};

static void deliver(void *argument)
{
    struct delivery *delivery = argument;
    struct lvol_writer *writer = delivery->writer;

    while (delivery->count && writer->leaf_count < LVOL_SPARE_LEAVES)
        writer->leaves[writer->leaf_count++] = delivery->leaves[--delivery->count];
    writer->starved = !writer->leaf_count || (!writer->store->free_slots && writer->found_no_slot);
    lvol_writer_retry(writer);
}

/* Gets the writer the leaves and slots that it may not allocate itself. */
static void supply(struct lvol_store *store)
{
    struct delivery delivery = {store->writer};
    bool has_memory = lvol_has_memory(LVOL_SPARE_LEAVES * LVOL_LEAF_BYTES);

    while (has_memory && delivery.count < LVOL_SPARE_LEAVES &&
           (delivery.leaves[delivery.count] = malloc(LVOL_LEAF_BYTES)))
        delivery.count++;
    store->writer->found_no_slot = false;
    if (load_relaxed(&store->free_slots) <= LVOL_SPARE_SLOTS && !load_relaxed(&store->failed) &&
        lvol_slots_extend(store) == 0 && !load_relaxed(&store->free_slots)) {
        if (lvol_pause(store) == 0 && !store->free_slots)
            store->writer->found_no_slot = !lvol_fill_for_slots(store);
        lvol_resume(store);
    }
    reactor_call(store->writer->reactor, deliver, &delivery);
    while (delivery.count)
        free(delivery.leaves[--delivery.count]);
}

static bool merge_some(struct lvol_store *store)
{
    if (store->merge_failed || !lvol_has_merges(store))
        return false;

    int rc = lvol_pause(store) ?: lvol_merge_some(store);
    lvol_resume(store);
    if ((store->merge_failed = rc < 0))
        log_error("store '%s' cannot free the space of a deleted snapshot: %s. The next deletion "
                  "tries again",
                  store->catalog.name, strerror(-rc));
    return true;
}

static bool is_sound(const struct lvol_store *store)
{
    return store->repaired && !load_relaxed(&store->failed);
}

/* Returns whether it did anything. Unless it `may_pause`, it leaves what holds first writes up. */
static bool step(struct lvol_store *store, bool may_pause, uint64_t *paused_ns)
{
    bool served = false;

    lvol_lock(store);
    if (take_want(store, LVOL_WANT_REPAIR)) {
        lvol_prepare_change(store);
        served = true;
    }
    if (take_want(store, LVOL_WANT_CHECKPOINT)) {
        take_want(store, LVOL_WANT_CHECKPOINT_SOON);
        lvol_checkpoint(store);
        served = true;
    }
    /* So an idle store does not depend on its memory log. */
    if (take_want(store, LVOL_WANT_EMPTY_LOG) && !load_relaxed(&store->has_intents) &&
        !load_relaxed(&store->failed)) {
        lvol_pause(store);
        lvol_resume(store);
    }
    if (take_want(store, LVOL_WANT_SUPPLIES)) {
        supply(store);
        served = true;
    }

    uint64_t start_ns = clock_ns();
    store->has_held_writes_up = false;
    served |= may_pause && lvol_serve_requests(store);
    served |= may_pause && is_sound(store) && merge_some(store);
    *paused_ns = store->has_held_writes_up ? clock_ns() - start_ns : 0;
    lvol_unlock(store, 0, NULL);
    return served;
}

struct clearer {
    uint64_t bytes;
    uint64_t next_ms; /* 0 if nothing was left to clear */
};

/*
 * A discard holds up checkpoints, and on a file all other requests too, for as long as it takes.
 * That can be a millisecond for each piece that was written. So it gets a third of the time.
 */
static bool clear_some(struct lvol_store *store, struct clearer *clearer)
{
    lvol_lock(store);

    uint64_t start_ns = clock_ns();
    bool served = is_sound(store) && lvol_clear_freed(store, clearer->bytes);
    uint64_t end_ns = clock_ns(), took_ns = end_ns - start_ns;

    lvol_unlock(store, 0, NULL);
    if (!served)
        clearer->bytes = CLEAR_BYTES_MIN;
    else if (took_ns > CLEAR_STEP_NS)
        clearer->bytes = MAX(clearer->bytes * CLEAR_STEP_NS / took_ns, CLEAR_BYTES_MIN);
    else
        clearer->bytes = MIN(2 * clearer->bytes, CLEAR_BYTES_MAX);
    clearer->next_ms =
        served ? howmany(end_ns + MIN(2 * took_ns, CLEAR_REST_MS_MAX * NS_PER_MS), NS_PER_MS) : 0;
    return served;
}

bool lvol_store_step(struct lvol_store *store)
{
    bool served = step(store, true, &(uint64_t){0});

    return clear_some(store, &(struct clearer){CLEAR_BYTES_MAX}) || served;
}

/* A time of 0 never comes. */
static uint64_t earlier(uint64_t one_ms, uint64_t other_ms)
{
    return MIN(one_ms - 1, other_ms - 1) + 1;
}

static void await_wake(struct lvol_store *store, uint64_t now_ms, uint64_t until_ms)
{
    int timeout_ms = until_ms ? (int)(until_ms - MIN(until_ms, now_ms)) : -1;
    eventfd_t wakes;

    if (poll(&(struct pollfd){store->wake_fd, POLLIN}, 1, timeout_ms) > 0)
        eventfd_read(store->wake_fd, &wakes);
}

struct schedule {
    uint64_t due_ms; /* 0 while the log is empty */
    uint64_t appended;
    unsigned delays;
};

/* Returns whether it has asked for a checkpoint. */
static bool follow_schedule(struct lvol_store *store, struct schedule *schedule, uint64_t now_ms)
{
    const struct lvol_log *log = &store->writer->log;
    bool has_pointer = load_relaxed(&log->has_pointer) && !load_relaxed(&store->failed);
    uint64_t appended = load_relaxed(&log->appended);

    if (!has_pointer && !(load_relaxed(&store->wanted) & LVOL_WANT_CHECKPOINT_SOON))
        schedule->due_ms = 0;
    else if (!schedule->due_ms)
        *schedule = (struct schedule){now_ms + CHECKPOINT_DELAY_MS, appended};
    if (!schedule->due_ms || now_ms < schedule->due_ms)
        return false;

    bool is_idle = appended == schedule->appended;
    if (has_pointer && !is_idle && ++schedule->delays < CHECKPOINT_DELAYS_MAX) {
        schedule->due_ms = now_ms + CHECKPOINT_DELAY_MS;
        schedule->appended = appended;
        return false;
    }
    schedule->due_ms = 0;
    lvol_want(store, LVOL_WANT_CHECKPOINT);
    if (has_pointer && is_idle)
        lvol_want(store, LVOL_WANT_EMPTY_LOG);
    return true;
}

static void *work(void *argument)
{
    struct lvol_store *store = argument;
    uint64_t rest_until_ms = 0, paused_ns;
    struct schedule schedule = {0};
    struct clearer clearer = {CLEAR_BYTES_MIN};

    while (!load_acquire(&store->stopping)) {
        bool rests = clock_ns() / NS_PER_MS < rest_until_ms;
        bool served = step(store, !rests, &paused_ns);

        if (clearer.next_ms <= clock_ns() / NS_PER_MS)
            clear_some(store, &clearer);

        uint64_t now_ms = clock_ns() / NS_PER_MS;

        /* First writes that discards or a merge have held up get as much time as that took. */
        if (paused_ns)
            rest_until_ms = now_ms + MIN(howmany(paused_ns, NS_PER_MS), REST_MS_MAX);
        if (!follow_schedule(store, &schedule, now_ms) && !served)
            await_wake(store, now_ms,
                       earlier(rests ? rest_until_ms : schedule.due_ms, clearer.next_ms));
    }
    return NULL;
}

int lvol_worker_start(struct lvol_store *store, struct error *error)
{
    if (reactor_self || store->read_only)
        return 0;
    store->wake_fd = eventfd(0, EFD_CLOEXEC);

    int rc = store->wake_fd < 0 ? last_errno() : -pthread_create(&store->worker, NULL, work, store);
    if (rc < 0)
        return fail(error, rc, "cannot start a thread for store '%s'", store->catalog.name);
    pthread_setname_np(store->worker, "volume-store");
    store->has_worker = true;
    return 0;
}

void lvol_worker_stop(struct lvol_store *store)
{
    if (store->has_worker) {
        store_release(&store->stopping, true);
        lvol_wake_worker(store);
        {
            CONTROL_UNLOCKED("its store's storage");
            pthread_join(store->worker, NULL);
        }
        store->has_worker = false;
    }
    close_fd(&store->wake_fd);
}
