/*
 * Reactors: one pinned, polling thread for each core. All I/O runs on them. Code on a reactor
 * never waits, locks or allocates; other threads reach its data by sending it a message.
 *
 * A turn runs the messages and the timers, then the pollers phase by phase. When it has found no
 * work for as long as base/adaptive_poll.h allows, the reactor asks its pollers whether it may
 * sleep, and waits for a message, a timer or a watched descriptor.
 *
 * A reactor can be lent to another thread (base/loan.h). So what belongs to a reactor is found by
 * its index, and is never thread-local.
 */
#pragma once

#include <pthread.h>
#include <sched.h>

#include "base/error.h"
#include "base/event.h"
#include "base/mailbox.h"
#include "base/timer.h"

#define REACTORS_MAX 64
#define SLEEP_FOREVER UINT64_MAX

enum poll_phase {
    POLL_HARVEST,  /* take new requests, and submit them to bdevs */
    POLL_DEVICE,   /* hand one batch to each device, and reap */
    POLL_COMPLETE, /* run completions */
    POLL_PUBLISH,  /* tell the guests */
    POLL_PHASES,
};

/* A function that a reactor calls in every turn. All three callbacks run on that reactor. */
struct poller {
    /* Returns how much work it found. */
    unsigned (*poll)(struct poller *poller);
    /* Optional. Arranges a wake-up, and returns for how many ticks the reactor may sleep. */
    uint64_t (*prepare_sleep)(struct poller *poller);
    /* Optional. Follows each prepare_sleep(), whether or not the reactor slept. */
    void (*resume)(struct poller *poller);
    struct poller *next;
};

/* A call to be made on a reactor. The sender owns it, and keeps it alive until `run` is called. */
struct message {
    struct mail mail;
    void (*run)(struct message *message);
};

struct reactor {
    /* These do not change once the reactor runs. */
    unsigned index;      /* below reactor_count */
    int cpu;             /* -1 if it is not pinned */
    uint64_t numa_nodes; /* as in base/numa.h */
    int epoll_fd, wake_fd;
    pthread_t thread;
    int thread_id; /* the kernel's; set as the thread starts */
    uint64_t (*fake_clock)(void);

    /* Only the reactor writes these. */
    uint64_t now CACHE_ALIGNED; /* ticks, as of the turn's start or of reactor_update_now() */
    struct poller *pollers[POLL_PHASES];
    struct timer_heap timers;
    bool stopping, awaits_silent_device;
    uint64_t start_ticks, busy_ticks;
    uint64_t guest_ticks; /* atomic: when it last answered a guest, or 0 */
    /* The per-reactor state of bdev/core/request.h. It is here to spare each request a look-up. */
    uint64_t bdev_state[8] CACHE_ALIGNED;

    /* Threads that send messages share these with the reactor. */
    struct mailbox mailbox CACHE_ALIGNED;
    bool sleeping;
};

extern struct reactor *reactors[REACTORS_MAX];
extern unsigned reactor_count;
/* The reactor that the calling thread is running, or NULL if it runs none. */
extern __thread struct reactor *reactor_self;

/*
 * Starts a reactor on each of `cpus`. The caller, and the threads that it starts from then on,
 * keep to the remaining CPUs, if there are any.
 */
int reactors_start(const cpu_set_t *cpus, bool always_poll, struct error *error);
/* Lets the calling thread run on all CPUs that the process started with, the reactors' included. */
void reactors_share_cpus(void);
/* Starts reactors that may run on any of the caller's CPUs, and sleep when they are idle. */
int reactors_start_unpinned(unsigned count, struct error *error);
/* For tests: the calling thread becomes the only reactor, and calls reactor_turn() itself. */
void reactors_start_manual(uint64_t (*fake_clock)(void));
/*
 * Stops and frees all reactors. The thread that started them calls it, once their users are gone.
 */
void reactors_stop(void);

/*
 * Queues a message and wakes the reactor, without waiting. Any thread may call it. Messages from
 * one thread run in the order sent.
 */
void reactor_send(struct reactor *reactor, struct message *message);
/*
 * Runs `function` on the reactor and waits for it to return. On that reactor it is a plain call;
 * another reactor must not use it. It needs no deadline, because a reactor never blocks.
 */
void reactor_call(struct reactor *reactor, void (*function)(void *), void *argument);
/*
 * Waits, with no deadline, until a reactor signals `event`. A task with a claim gives the control
 * lock up meanwhile. Of the reactors, only a manual one may call it, and runs turns until then.
 */
void reactor_await(struct event *event);

/*
 * Wakes the reactor each time that `fd` becomes readable or is signalled again. The descriptor
 * stays the caller's, and is never read. Any thread may call these two.
 */
int reactor_watch(struct reactor *reactor, int fd);
void reactor_unwatch(struct reactor *reactor, int fd);

/*
 * These add a poller at the end of a phase, or remove it, and return when that is done. The poller
 * stays the caller's. Any thread but another reactor may call them. A running poller may add
 * another, and may remove itself but no other.
 */
void reactor_add_poller(struct reactor *reactor, enum poll_phase phase, struct poller *poller);
void reactor_remove_poller(struct reactor *reactor, struct poller *poller);

struct reactor_times {
    uint64_t busy_ticks; /* in turns that found work */
    uint64_t idle_ticks; /* polling in vain, or asleep */
};

/* Any thread may call these two. Both give ticks (base/clock.h). */
struct reactor_times reactor_times(const struct reactor *reactor);
uint64_t reactor_read_clock(const struct reactor *reactor);

/* Runs one turn, and returns how much work it found. Only the reactor's thread may call it. */
unsigned reactor_turn(struct reactor *reactor);
/* Reads the clock into `now`, and returns it. Only the reactor's thread may call it. */
uint64_t reactor_update_now(struct reactor *reactor);

/*
 * A poller calls this in each turn in which it has commands in flight whose completion would not
 * wake the reactor. The reactor then polls until it has had no work for a millisecond.
 */
static inline void reactor_keep_polling(void)
{
    reactor_self->awaits_silent_device = true;
}

/* Sets a timer for `due`, in ticks, or moves it if it is set. It runs on the timer's reactor. */
static inline void timer_set(struct timer *timer, uint64_t due)
{
    timer_heap_set(&reactor_self->timers, timer, due);
}

/* Does nothing to a timer that is not set. It runs on the timer's reactor. */
static inline void timer_cancel(struct timer *timer)
{
    timer_heap_cancel(&reactor_self->timers, timer);
}
