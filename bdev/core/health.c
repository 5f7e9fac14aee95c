#include "bdev/core/health.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/events.h"
#include "base/log.h"
#include "bdev/core/device.h"
#include "bdev/core/stats.h"

#define PERIOD_NS NS_PER_S
#define SLOW_S 1
/* A disk on which only some requests fail does not turn ok between them. */
#define ERROR_HOLD_NS (5 * NS_PER_S)

struct bdev_watch {
    struct bdev *bdev;
    struct bdev_health health;
    bool failing;              /* nothing has shown that the last error is over */
    uint64_t successes_before; /* of that operation, when the error was noticed */
    TAILQ_ENTRY(bdev_watch) link;
};

/* Its holder waits for reactors, and for nothing else. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, bdev_watch) watches = TAILQ_HEAD_INITIALIZER(watches);
static uint64_t survey;

static pthread_t watcher;
static bool has_watcher;
static struct event stopping;

const char *bdev_status_name(enum bdev_status status)
{
    static const char *const names[] = {"ok",   "slow",   "degraded", "full",
                                        "hung", "failed", "missing"};

    return names[status];
}

void bdev_finding_raise(struct bdev_finding *finding, enum bdev_status status, const char *reason,
                        const char *format, ...)
{
    va_list arguments;

    if (status <= finding->status)
        return;
    finding->status = status;
    finding->reason = reason;
    va_start(arguments, format);
    vsnprintf(finding->cause, sizeof(finding->cause), format, arguments);
    va_end(arguments);
}

/* On a reactor. A request's frames name the statistics of each bdev that it is in. */
static void survey_requests(void *unused)
{
    uint64_t now = reactor_update_now(reactor_self);

    for (struct bdev_link *link = bdev_flight()->next; link != bdev_flight(); link = link->next) {
        const struct bdev_io *io = container_of(link, struct bdev_io, flight);

        for (const struct bdev_frame *frame = io->frames; frame < io->frames + io->depth; frame++) {
            struct bdev_stats *stats = frame->context;

            if (frame->function)
                continue;
            if (stats->survey != survey)
                stats->in_flight = stats->oldest_ticks = 0;
            stats->survey = survey;
            stats->in_flight++;
            stats->oldest_ticks = MAX(stats->oldest_ticks, bdev_io_waited(io, now));
        }
    }
}

static void gather(struct bdev_watch *watch)
{
    struct bdev_health *health = &watch->health;
    const struct bdev *bdev = watch->bdev;
    uint64_t successes[BDEV_OPS] = {0};
    bool failed_anew = false;

    health->in_flight = health->oldest_ticks = 0;
    memset(health->errors, 0, sizeof(health->errors));
    for (const struct bdev_stats *part = bdev->stats; part < bdev->stats + reactor_count; part++) {
        uint64_t error_ticks = load_acquire(&part->last_error_ticks);
        int error = load_relaxed(&part->last_error), code = -(error / BDEV_OPS);

        if (part->survey == survey) {
            health->in_flight += part->in_flight;
            health->oldest_ticks = MAX(health->oldest_ticks, part->oldest_ticks);
        }
        for (int op = 0; op < BDEV_OPS; op++) {
            health->errors[op] += load_relaxed(&part->op[op].errors);
            successes[op] += load_relaxed(&part->op[op].ops);
        }
        if (error_ticks > health->last_error.ticks && !(code == -EROFS && bdev->read_only)) {
            health->last_error = (typeof(health->last_error)){code, error % BDEV_OPS, error_ticks};
            failed_anew = true;
        }
    }
    watch->failing |= failed_anew;
    /* The counters may have been reset. */
    if (failed_anew || successes[health->last_error.op] < watch->successes_before)
        watch->successes_before = successes[health->last_error.op];
}

static bool has_succeeded_since(const struct bdev_watch *watch)
{
    uint64_t successes = 0;

    for (unsigned i = 0; i < reactor_count; i++)
        successes += load_relaxed(&watch->bdev->stats[i].op[watch->health.last_error.op].ops);
    return successes > watch->successes_before;
}

static void judge_errors(struct bdev_watch *watch, struct bdev_finding *finding, uint64_t now)
{
    const typeof(watch->health.last_error) *last = &watch->health.last_error;
    bool for_space = last->code == -ENOSPC || last->code == -EDQUOT;

    /* A full file system still takes writes to what has been allocated. */
    if (watch->failing && now > last->ticks + ticks_from_ns(ERROR_HOLD_NS))
        watch->failing = last->code == -ENOSPC && finding->room != BDEV_ROOM_UNKNOWN
                             ? finding->room == BDEV_ROOM_NONE
                             : !has_succeeded_since(watch);
    if (watch->failing)
        bdev_finding_raise(finding, for_space ? BDEV_FULL : BDEV_FAILED,
                           for_space ? "no_space" : "io_errors", "a %s has failed: %s",
                           bdev_op_name(last->op), strerror(-last->code));
}

static void judge_waiting(const struct bdev_health *health, struct bdev_finding *finding)
{
    if (health->oldest_ticks >= BDEV_HUNG_S * clock_hz)
        bdev_finding_raise(finding, BDEV_HUNG, "no_answer",
                           "a request has waited for more than %d s", BDEV_HUNG_S);
    else if (health->oldest_ticks >= SLOW_S * clock_hz)
        bdev_finding_raise(finding, BDEV_SLOW, "slow_answer",
                           "a request has waited for more than %d s", SLOW_S);
}

static void tell(const struct bdev_watch *watch, bool is_own)
{
    const struct bdev_finding *finding = &watch->health.finding;
    const char *name = watch->bdev->name, *status = bdev_status_name(finding->status);
    enum log_level level = finding->status == BDEV_OK     ? LOG_LEVEL_INFO
                           : finding->status == BDEV_SLOW ? LOG_LEVEL_WARNING
                                                          : LOG_LEVEL_ERROR;
    char text[sizeof(finding->cause) + 16];

    snprintf(text, sizeof(text), "%s%s%s", status, finding->reason ? ": " : "", finding->cause);
    events_post("status", "bdev", name, "%s", text);
    /* A store's thousands of volumes change with its base, and slowness can come and go. */
    if (is_own && !watch->bdev->base && finding->status > BDEV_SLOW)
        log_line(level, "bdev '%s' is %s", name, text);
    else if (is_own)
        log_limited(level, "bdev '%s' is %s", name, text);
    else
        log_limited(level, "bdev '%s', on '%s', is %s", name, watch->health.origin, text);
}

/* That of the child which is worst off, or NULL if no child's trouble is the bdev's own. */
static const struct bdev_health *worst_below(const struct bdev *bdev)
{
    const struct bdev_health *worst = NULL;
    const struct bdev_edge *edge;

    if (!bdev->ops->survives_without)
        bdev_foreach_child (edge, bdev)
            if (!worst || edge->child->watch->health.finding.status > worst->finding.status)
                worst = &edge->child->watch->health;
    return worst;
}

static void judge(struct bdev_watch *watch, uint64_t now)
{
    struct bdev *bdev = watch->bdev;
    struct bdev_health *health = &watch->health;
    const struct bdev_health *below = worst_below(bdev);
    struct bdev_finding finding = {.room = below ? below->finding.room : BDEV_ROOM_UNKNOWN};

    gather(watch);
    if (bdev->ops->probe)
        bdev->ops->probe(bdev, &finding);
    judge_errors(watch, &finding, now);
    judge_waiting(health, &finding);

    bool is_own = !below || !below->finding.status || below->finding.status < finding.status;
    if (!is_own)
        finding = below->finding;
    memcpy(health->origin, is_own ? bdev->name : below->origin, sizeof(health->origin));

    if (finding.status != health->finding.status)
        health->status_ticks = now;
    bool changed = strcmp(finding.reason ?: "", health->finding.reason ?: "") != 0;
    health->finding = finding;
    if (changed)
        tell(watch, is_own);
}

void bdev_health_refresh(void)
{
    struct bdev_watch *watch;

    pthread_mutex_lock(&lock);
    survey++;
    for (unsigned i = 0; i < reactor_count; i++)
        if (bdev_io_any_in_flight(i))
            reactor_call(reactors[i], survey_requests, NULL);

    uint64_t now = reactor_read_clock(reactors[0]);
    TAILQ_FOREACH (watch, &watches, link)
        judge(watch, now);
    pthread_mutex_unlock(&lock);
}

void bdev_health_get(const struct bdev *bdev, struct bdev_health *health)
{
    pthread_mutex_lock(&lock);
    *health = bdev->watch->health;
    pthread_mutex_unlock(&lock);
}

void bdev_health_lock(void)
{
    pthread_mutex_lock(&lock);
}

void bdev_health_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void bdev_health_attach(struct bdev *bdev)
{
    bdev->watch = must_alloc(sizeof(*bdev->watch));
    bdev->watch->bdev = bdev;
    bdev->watch->health.status_ticks = reactor_read_clock(reactors[0]);
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&watches, bdev->watch, link);
    pthread_mutex_unlock(&lock);
}

void bdev_health_detach(struct bdev *bdev)
{
    pthread_mutex_lock(&lock);
    TAILQ_REMOVE(&watches, bdev->watch, link);
    pthread_mutex_unlock(&lock);
    free(bdev->watch);
}

static void *watcher_main(void *unused)
{
    pthread_setname_np(pthread_self(), "health");
    while (!event_wait_for(&stopping, PERIOD_NS))
        bdev_health_refresh();
    return NULL;
}

void bdev_health_start(void)
{
    /* A manual reactor takes no calls from other threads. */
    if (reactor_self)
        return;
    stopping = (struct event){0};
    has_watcher = pthread_create(&watcher, NULL, watcher_main, NULL) == 0;
    if (!has_watcher)
        log_error("cannot start a thread: a bdev's status is judged only when it is asked for");
}

void bdev_health_stop(void)
{
    if (!has_watcher)
        return;
    event_signal(&stopping);
    pthread_join(watcher, NULL);
    has_watcher = false;
}
