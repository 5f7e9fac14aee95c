#include "target/stop.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "target/supervisor.h"

static sigset_t signals;
static uint64_t stop_timeout_ns;
/* The first is ready while a signal waits to be taken, as during the start. */
static int pending_fd = -1, begun_fd = -1;

void stop_block_signals(void)
{
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
}

/* To end here is as safe as a crash: the kernel keeps our locks until our I/O has ended. */
static void *enforce_deadline(void *unused)
{
    struct pollfd ready[] = {{pending_fd, POLLIN}, {begun_fd, POLLIN}};
    struct timespec timeout = timespec_from_ns(stop_timeout_ns);

    TEMP_FAILURE_RETRY(poll(ready, ARRAY_SIZE(ready), -1));
    TEMP_FAILURE_RETRY(nanosleep(&timeout, &timeout));
    log_error("storage has not answered within %lu s of the order to stop; ending without it",
              (uint64_t)(stop_timeout_ns / NS_PER_S));
    log_stop();
    _exit(EXIT_FAILURE);
}

int stop_watch(uint64_t timeout_ns, struct error *error)
{
    pthread_t thread;

    stop_timeout_ns = timeout_ns;
    pending_fd = signalfd(-1, &signals, SFD_CLOEXEC);
    begun_fd = eventfd(0, EFD_CLOEXEC);

    int rc = pending_fd < 0 || begun_fd < 0
                 ? last_errno()
                 : -pthread_create(&thread, NULL, enforce_deadline, NULL);
    if (rc < 0)
        return fail(error, rc, "cannot watch for signals");
    pthread_setname_np(thread, "stop");
    pthread_detach(thread);
    return 0;
}

int stop_await_signal(void)
{
    uint64_t period_ns = supervisor_period_ns();
    struct timespec period = timespec_from_ns(period_ns);
    int number;

    while ((number = sigtimedwait(&signals, NULL, period_ns == UINT64_MAX ? NULL : &period)) < 0)
        if (errno == EAGAIN)
            supervisor_beat();
    return number;
}

void stop_begin(void)
{
    eventfd_write(begun_fd, 1);
}
