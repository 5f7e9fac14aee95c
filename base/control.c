#include "base/control.h"

#include <pthread.h>

#include "base/clock.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;

void control_lock(void)
{
    pthread_mutex_lock(&lock);
}

void control_unlock(void)
{
    pthread_cond_broadcast(&released);
    pthread_mutex_unlock(&lock);
}

void control_wait_until(uint64_t deadline_ns)
{
    struct timespec deadline = timespec_from_ns(deadline_ns);

    pthread_cond_clockwait(&released, &lock, CLOCK_MONOTONIC, &deadline);
}
