#include "base/event.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

enum {
    PENDING,
    AWAITED,
    SIGNALLED,
};

void event_signal(struct event *event)
{
    /* The event may be gone before the wake, which then is a harmless spurious one. */
    if (__atomic_exchange_n(&event->state, SIGNALLED, __ATOMIC_ACQ_REL) == AWAITED)
        syscall(SYS_futex, &event->state, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

bool event_is_signalled(const struct event *event)
{
    return load_acquire(&event->state) == SIGNALLED;
}

bool event_wait_for(struct event *event, uint64_t timeout_ns)
{
    uint64_t start = clock_ns();
    uint32_t expected = PENDING;

    __atomic_compare_exchange_n(&event->state, &expected, AWAITED, false, __ATOMIC_ACQ_REL,
                                __ATOMIC_ACQUIRE);
    while (!event_is_signalled(event)) {
        uint64_t waited = clock_ns() - start;

        if (waited >= timeout_ns)
            return false;
        struct timespec left = timespec_from_ns(timeout_ns - waited);
        syscall(SYS_futex, &event->state, FUTEX_WAIT_PRIVATE, AWAITED, &left, NULL, 0);
    }
    return true;
}

void event_wait(struct event *event)
{
    while (!event_wait_for(event, 3600 * NS_PER_S))
        ;
}
