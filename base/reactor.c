#include "base/reactor.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/adaptive_poll.h"
#include "base/clock.h"
#include "base/control.h"
#include "base/numa.h"

/* Long enough to span a drive's latency. */
#define SILENT_DEVICE_NS (1 * NS_PER_MS)
/* Preparing to sleep is not cheap, so a refusal stands for this long. */
#define REFUSAL_NS (4 * NS_PER_US)

struct reactor *reactors[REACTORS_MAX];
unsigned reactor_count;
__thread struct reactor *reactor_self;

static bool never_sleeps;

uint64_t reactor_read_clock(const struct reactor *reactor)
{
    return unlikely(reactor->fake_clock) ? reactor->fake_clock() : clock_ticks();
}

uint64_t reactor_update_now(struct reactor *reactor)
{
    reactor->now = reactor_read_clock(reactor);
    return reactor->now;
}

static unsigned run_messages(struct reactor *reactor)
{
    unsigned count = 0;

    for (struct mail *mail = mailbox_take(&reactor->mailbox); mail; count++) {
        struct message *message = container_of(mail, struct message, mail);

        mail = mail->next;
        message->run(message);
    }
    return count;
}

/* `*published` becomes the part of the work that was in the last phase. */
static ALWAYS_INLINE unsigned run_turn(struct reactor *reactor, unsigned *published)
{
    unsigned work = 0;

    if (unlikely(!mailbox_is_empty(&reactor->mailbox)))
        work += run_messages(reactor);
    if (reactor->timers.earliest <= reactor->now)
        timer_heap_fire(&reactor->timers, reactor->now);
#pragma GCC unroll 4
    for (int phase = 0; phase < POLL_PHASES; phase++) {
        *published = 0;
        for (struct poller *poller = reactor->pollers[phase]; poller; poller = poller->next)
            *published += poller->poll(poller);
        work += *published;
    }
    return work;
}

unsigned reactor_turn(struct reactor *reactor)
{
    unsigned published;

    reactor_update_now(reactor);
    return run_turn(reactor, &published);
}

/* Watches are edge-triggered, so taking their events clears them with no read of each one. */
static void wait_for_wake(struct reactor *reactor, uint64_t ticks)
{
    struct epoll_event events[64];
    int timeout_ms = -1;

    if (ticks != SLEEP_FOREVER) {
        struct pollfd ready = {.fd = reactor->epoll_fd, .events = POLLIN};
        struct timespec timeout = timespec_from_ns(ticks_to_ns(ticks));

        if (ppoll(&ready, 1, &timeout, NULL) <= 0)
            return;
        timeout_ms = 0;
    }
    while (epoll_wait(reactor->epoll_fd, events, ARRAY_SIZE(events), timeout_ms) ==
           ARRAY_SIZE(events))
        timeout_ms = 0;
}

/* Returns whether it slept. */
static bool try_to_sleep(struct reactor *reactor)
{
    uint64_t due = reactor->timers.earliest;
    uint64_t ticks = due == UINT64_MAX ? SLEEP_FOREVER : due - MIN(due, reactor->now);

    for (int phase = 0; phase < POLL_PHASES; phase++)
        for (struct poller *poller = reactor->pollers[phase]; poller; poller = poller->next) {
            uint64_t allowed = poller->prepare_sleep ? poller->prepare_sleep(poller) : ticks;

            ticks = MIN(ticks, allowed);
        }

    store_relaxed(&reactor->sleeping, true);
    full_barrier(); /* pairs with the post in reactor_send(): one side sees the other */
    bool sleeps = ticks && mailbox_is_empty(&reactor->mailbox);
    if (sleeps)
        wait_for_wake(reactor, ticks);
    store_relaxed(&reactor->sleeping, false);

    for (int phase = 0; phase < POLL_PHASES; phase++)
        for (struct poller *poller = reactor->pollers[phase]; poller; poller = poller->next)
            if (poller->resume)
                poller->resume(poller);
    return sleeps;
}

/* The time between two turns that found work. */
struct gap {
    uint64_t start, next_try; /* ticks */
    /* A guest's next request and a device's answer each come after gaps of their own kind. */
    struct adaptive_poll *polling, for_guests, for_devices;
    uint64_t silent_device_ticks, refusal_ticks;
};

/* After a turn that found no work. A wake-up that brings none goes back to sleep after one turn. */
static void poll_on_or_sleep(struct reactor *reactor, struct gap *gap)
{
    uint64_t now = reactor->now;
    uint64_t window =
        reactor->awaits_silent_device ? gap->silent_device_ticks : gap->polling->window;

    reactor->awaits_silent_device = false;
    if (now - gap->start < window || now < gap->next_try ||
        reactor->timers.earliest < now + gap->polling->worth || never_sleeps)
        return;
    if (!try_to_sleep(reactor))
        gap->next_try = now + gap->refusal_ticks;
    reactor_update_now(reactor);
}

static void *reactor_main(void *argument)
{
    struct reactor *reactor = argument;

    reactor_self = reactor;
    store_relaxed(&reactor->thread_id, gettid());
    prctl(PR_SET_TIMERSLACK, 1);

    struct gap gap = {.start = reactor_update_now(reactor),
                      .polling = &gap.for_guests,
                      .silent_device_ticks = ticks_from_ns(SILENT_DEVICE_NS),
                      .refusal_ticks = ticks_from_ns(REFUSAL_NS)};
    adaptive_poll_init(&gap.for_guests);
    adaptive_poll_init(&gap.for_devices);
    while (!reactor->stopping) {
        uint64_t start = reactor->now;
        unsigned published, work = run_turn(reactor, &published);
        uint64_t end = reactor_update_now(reactor);

        if (!work) {
            poll_on_or_sleep(reactor, &gap);
            continue;
        }
        counter_add(&reactor->busy_ticks, end - start);
        if (start != gap.start)
            adaptive_poll_learn(gap.polling, start - gap.start);
        gap.start = end;
        gap.polling = published ? &gap.for_guests : &gap.for_devices;
    }
    return NULL;
}

struct reactor_times reactor_times(const struct reactor *reactor)
{
    uint64_t busy = load_relaxed(&reactor->busy_ticks);

    return (struct reactor_times){busy, clock_ticks() - reactor->start_ticks - busy};
}

static void reactor_free(struct reactor *reactor)
{
    timer_heap_free(&reactor->timers);
    close_fd(&reactor->epoll_fd);
    close_fd(&reactor->wake_fd);
    free(reactor);
}

static struct reactor *reactor_new(int cpu)
{
    struct reactor *reactor = must_alloc(sizeof(*reactor));

    reactor->index = reactor_count;
    reactor->cpu = cpu;
    reactor->numa_nodes = numa_nodes_of_cpu(cpu);
    reactor->start_ticks = clock_ticks();
    timer_heap_init(&reactor->timers);
    reactor->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    reactor->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (reactor_watch(reactor, reactor->wake_fd) < 0) {
        reactor_free(reactor);
        return NULL;
    }
    return reactor;
}

static int start_one(int cpu, struct error *error)
{
    struct reactor *reactor = reactor_new(cpu);
    pthread_attr_t attributes;
    cpu_set_t only;
    char name[24];

    if (!reactor)
        return fail(error, -EMFILE, "no descriptors are left for the reactor on CPU %d", cpu);
    pthread_attr_init(&attributes);
    if (cpu >= 0) {
        CPU_ZERO(&only);
        CPU_SET(cpu, &only);
        pthread_attr_setaffinity_np(&attributes, sizeof(only), &only);
    }
    int rc = -pthread_create(&reactor->thread, &attributes, reactor_main, reactor);
    pthread_attr_destroy(&attributes);
    if (rc < 0) {
        reactor_free(reactor);
        return fail(error, rc, "cannot run a reactor on CPU %d: %s", cpu,
                    rc == -EINVAL ? "it is absent, offline or outside this process's cpuset; "
                                    "change the cpumask"
                                  : strerror(-rc));
    }
    snprintf(name, sizeof(name), cpu < 0 ? "reactor" : "reactor-%d", cpu);
    pthread_setname_np(reactor->thread, name);
    reactors[reactor_count++] = reactor;
    return 0;
}

static cpu_set_t cpus_at_start;

void reactors_share_cpus(void)
{
    if (CPU_COUNT(&cpus_at_start))
        sched_setaffinity(0, sizeof(cpus_at_start), &cpus_at_start);
}

static void leave_cpus(const cpu_set_t *cpus)
{
    cpu_set_t allowed, taken;

    if (sched_getaffinity(0, sizeof(allowed), &allowed) < 0)
        return;
    cpus_at_start = allowed;
    CPU_AND(&taken, &allowed, cpus);
    CPU_XOR(&allowed, &allowed, &taken);
    if (CPU_COUNT(&allowed))
        sched_setaffinity(0, sizeof(allowed), &allowed);
}

int reactors_start(const cpu_set_t *cpus, bool always_poll, struct error *error)
{
    ASSERT(reactor_count == 0);
    if (CPU_COUNT(cpus) > REACTORS_MAX)
        return fail(error, -EINVAL, "the cpumask names %d CPUs, and the limit is %d",
                    CPU_COUNT(cpus), REACTORS_MAX);
    clock_init();
    never_sleeps = always_poll;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        int rc = CPU_ISSET(cpu, cpus) ? start_one(cpu, error) : 0;

        if (rc < 0) {
            reactors_stop();
            return rc;
        }
    }
    leave_cpus(cpus);
    return 0;
}

int reactors_start_unpinned(unsigned count, struct error *error)
{
    ASSERT(reactor_count == 0 && count <= REACTORS_MAX);
    clock_init();
    while (reactor_count < count) {
        int rc = start_one(-1, error);

        if (rc < 0) {
            reactors_stop();
            return fail(error, rc, "cannot start %u reactors: %s", count, strerror(-rc));
        }
    }
    return 0;
}

void reactors_start_manual(uint64_t (*fake_clock)(void))
{
    ASSERT(reactor_count == 0);
    reactor_self = reactor_new(0);
    ASSERT(reactor_self);
    reactor_self->fake_clock = fake_clock;
    reactor_update_now(reactor_self);
    reactors[reactor_count++] = reactor_self;
}

static void stop(void *unused)
{
    reactor_self->stopping = true;
}

void reactors_stop(void)
{
    while (reactor_count) {
        struct reactor *reactor = reactors[reactor_count - 1];

        if (reactor != reactor_self) {
            reactor_call(reactor, stop, NULL);
            pthread_join(reactor->thread, NULL);
        }
        reactors[--reactor_count] = NULL;
        reactor_free(reactor);
    }
    reactor_self = NULL;
}

void reactor_send(struct reactor *reactor, struct message *message)
{
    mailbox_post(&reactor->mailbox, &message->mail);
    if (__atomic_load_n(&reactor->sleeping, __ATOMIC_SEQ_CST))
        eventfd_write(reactor->wake_fd, 1);
}

struct call {
    struct message message;
    void (*function)(void *);
    void *argument;
    struct event done;
};

static void run_call(struct message *message)
{
    struct call *call = container_of(message, struct call, message);

    call->function(call->argument);
    event_signal(&call->done);
}

void reactor_call(struct reactor *reactor, void (*function)(void *), void *argument)
{
    struct call call = {.message.run = run_call, .function = function, .argument = argument};

    if (reactor == reactor_self) {
        function(argument);
        return;
    }
    ASSERT(!reactor_self);
    reactor_send(reactor, &call.message);
    event_wait(&call.done);
}

void reactor_await(struct event *event)
{
    if (!reactor_self) {
        CONTROL_UNLOCKED("its storage");
        event_wait(event);
        return;
    }
    ASSERT(!reactor_self->thread);
    while (!event_is_signalled(event))
        reactor_turn(reactor_self);
}

int reactor_watch(struct reactor *reactor, int fd)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};

    return epoll_ctl(reactor->epoll_fd, EPOLL_CTL_ADD, fd, &event) < 0 ? last_errno() : 0;
}

void reactor_unwatch(struct reactor *reactor, int fd)
{
    epoll_ctl(reactor->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
}

struct placement {
    struct poller *poller;
    enum poll_phase phase;
};

static void link_poller(void *argument)
{
    struct placement *placement = argument;
    struct poller **link = &reactor_self->pollers[placement->phase];

    while (*link)
        link = &(*link)->next;
    placement->poller->next = NULL;
    *link = placement->poller;
}

static void unlink_poller(void *poller)
{
    for (int phase = 0; phase < POLL_PHASES; phase++)
        for (struct poller **link = &reactor_self->pollers[phase]; *link; link = &(*link)->next)
            if (*link == poller) {
                *link = (*link)->next;
                return;
            }
}

void reactor_add_poller(struct reactor *reactor, enum poll_phase phase, struct poller *poller)
{
    reactor_call(reactor, link_poller, &(struct placement){poller, phase});
}

void reactor_remove_poller(struct reactor *reactor, struct poller *poller)
{
    reactor_call(reactor, unlink_poller, poller);
}
