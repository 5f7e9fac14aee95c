#include "base/loan.h"

#include "base/clock.h"

/* How often the reactor's own thread looks whether the borrower has been there. */
#define WATCH_PERIOD_NS (1 * NS_PER_MS)
/* For how long it polls on after it has found work, to span a drive's latency. */
#define LINGER_NS (1 * NS_PER_MS)

static struct loan {
    pthread_mutex_t lock;
    uint64_t visits; /* atomic; counted before the lock is asked for */
    struct poller poller;
    struct event begun, ended;
} CACHE_ALIGNED loans[REACTORS_MAX];

static void stand_in(struct loan *loan, uint64_t visits)
{
    uint64_t now, until = 0;

    do {
        if (pthread_mutex_trylock(&loan->lock) != 0)
            return;
        if (reactor_turn(reactor_self))
            until = reactor_self->now + ticks_from_ns(LINGER_NS);
        now = reactor_self->now;
        pthread_mutex_unlock(&loan->lock);
    } while (now < until && load_relaxed(&loan->visits) == visits &&
             !event_is_signalled(&loan->ended));
}

/* The last poller of a turn, so nothing is left half done. It returns when the loan has ended. */
static unsigned step_back(struct poller *poller)
{
    struct loan *loan = container_of(poller, struct loan, poller);

    reactor_remove_poller(reactor_self, poller);
    poller->next = NULL; /* by the time that the turn goes on, any successor may be gone */
    event_signal(&loan->begun);
    for (uint64_t seen = 0; !event_wait_for(&loan->ended, WATCH_PERIOD_NS);) {
        uint64_t visits = load_relaxed(&loan->visits);

        if (visits == seen)
            stand_in(loan, visits);
        seen = visits;
    }
    return 0;
}

void reactor_loan_begin(struct reactor *reactor)
{
    struct loan *loan = &loans[reactor->index];

    *loan = (struct loan){PTHREAD_MUTEX_INITIALIZER, .poller.poll = step_back};
    reactor_add_poller(reactor, POLL_PUBLISH, &loan->poller);
    event_wait(&loan->begun);
}

static void do_nothing(void *unused)
{
}

void reactor_loan_end(struct reactor *reactor)
{
    event_signal(&loans[reactor->index].ended);
    /* The first can still be answered from inside step_back(). */
    reactor_call(reactor, do_nothing, NULL);
    reactor_call(reactor, do_nothing, NULL);
}

void reactor_loan_enter(struct reactor *reactor)
{
    struct loan *loan = &loans[reactor->index];

    counter_add(&loan->visits, 1);
    pthread_mutex_lock(&loan->lock);
    reactor_self = reactor;
}

void reactor_loan_leave(void)
{
    pthread_mutex_unlock(&loans[reactor_self->index].lock);
    reactor_self = NULL;
}
