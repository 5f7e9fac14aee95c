#include "target/sweeper.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/event.h"
#include "base/fd_deps.h"
#include "bdev/backends/file/lock.h"
#include "target/supervisor.h"

#define CRASH_CHECK_NS NS_PER_S
/* A close can hang too, as on FUSE. Another process then goes on with the rest. */
#define CLOSE_TIMEOUT_US 20000
#define EXIT_TIMEOUT_NS NS_PER_S
#define WATCH_PERIOD_MIN_US 500
#define WATCH_PERIOD_MAX_US 100000
#define DESCRIPTOR_TRIES 100

enum fate {
    FATE_NONE, /* it is not open, or is the sweeper's own */
    FATE_CLOSE,
    FATE_KEEP,
    FATE_AWAIT,
};

/* In memory that all these processes share. */
static struct {
    pthread_mutex_t alive; /* the kernel unlocks it when the thread that holds it dies */
    int next_fd, spared_fd;
} * shared;

static int status_fd; /* the daemon's /proc/self/status */
static pid_t daemon_pid;

/* From the daemon's death on. */
static uint8_t *fates; /* by descriptor, from FD_DEP_PROCESS on. Shared too */
static const struct fd_dep *deps;
static unsigned dep_count;

/* It never waits for a device, so nothing delays its death. */
static void *hold_until_death(void *holding)
{
    pthread_setname_np(pthread_self(), "life-sign");
    pthread_mutex_lock(&shared->alive);
    event_signal(holding);
    for (;;)
        pause();
    return NULL;
}

static pid_t fork_sharing_descriptors(void)
{
    return syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
}

/* -1 when there is none. */
static long status_field(int fd, const char *name)
{
    static char text[16384];
    ssize_t length = pread(fd, text, sizeof(text) - 1, 0);

    text[MAX(length, 0)] = '\0';
    const char *field = strstr(text, name);
    return field ? strtol(field + strlen(name), NULL, 10) : -1;
}

/*
 * By then every thread has been told to die, and none will return from the kernel. In a crash they
 * all stop before they die, until the last has come back from its disk.
 */
static void await_death(void)
{
    struct timespec deadline;

    do
        deadline = timespec_from_ns(clock_ns() + CRASH_CHECK_NS);
    while (pthread_mutex_clocklock(&shared->alive, CLOCK_MONOTONIC, &deadline) == ETIMEDOUT &&
           status_field(status_fd, "\nCoreDumping:") != 1);
}

static bool is_awaited(const struct fd_dep *dep)
{
    return dep->kind == FD_DEP_AWAITED &&
           __atomic_load_n(&fates[dep->fd], __ATOMIC_SEQ_CST) == FATE_AWAIT;
}

static const struct fd_dep *end_of_group(const struct fd_dep *first)
{
    const struct fd_dep *end = first;

    while (end < deps + dep_count && end->group == first->group)
        end++;
    return end;
}

static bool has_kind(const struct fd_dep *first, const struct fd_dep *end, enum fd_dep_kind kind)
{
    while (first < end && first->kind != kind)
        first++;
    return first < end;
}

/* Each is closed once only, since the watchers open files meanwhile. */
static void close_kept(int fd)
{
    if (__atomic_exchange_n(&fates[fd], FATE_NONE, __ATOMIC_SEQ_CST) == FATE_KEEP)
        close(fd);
}

static void end_wait(int fd)
{
    __atomic_store_n(&fates[fd], FATE_NONE, __ATOMIC_SEQ_CST);
    for (const struct fd_dep *first = deps, *end, *dep; first < deps + dep_count; first = end) {
        end = end_of_group(first);
        for (dep = first; dep < end && !is_awaited(dep);)
            dep++;
        if (dep < end)
            continue;
        for (dep = first; dep < end; dep++)
            if (dep->kind == FD_DEP_KEPT && load_relaxed(&fates[dep->fd]) == FATE_KEEP)
                close_kept(dep->fd);
    }
}

/* The daemon may have had no descriptor left, and the others are being closed. */
static bool awaits_descriptor(int fd, int *tries)
{
    return fd < 0 && errno == EMFILE && ++*tries < DESCRIPTOR_TRIES &&
           usleep(CLOSE_TIMEOUT_US) == 0;
}

static void await_exit(void)
{
    int process, tries = 0;

    do
        process = syscall(SYS_pidfd_open, daemon_pid, 0);
    while (awaits_descriptor(process, &tries));
    if (process >= 0)
        TEMP_FAILURE_RETRY(poll(&(struct pollfd){process, POLLIN}, 1, -1));
    else
        while (kill(daemon_pid, 0) == 0)
            usleep(WATCH_PERIOD_MAX_US);
    close_fd(&process);
}

/* The daemon's mark goes with the last request that holds its open file. Another open sees that. */
static void await_file(int fd)
{
    int other, tries = 0;
    char path[32];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    do
        other = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    while (awaits_descriptor(other, &tries));
    close(fd);
    if (other < 0) {
        await_exit();
        return;
    }
    for (int period = WATCH_PERIOD_MIN_US; backing_is_marked(other);
         period = MIN(2 * period, WATCH_PERIOD_MAX_US))
        usleep(period);
    close(other);
}

/* A process for each, since any call on a file may hang. They outlive the sweeper. */
static void start_watcher(int fd)
{
    pid_t watcher = fork_sharing_descriptors();

    if (watcher > 0)
        return;
    if (watcher < 0) { /* VMs must not be kept for ever */
        if (fd != FD_DEP_PROCESS)
            close(fd);
        end_wait(fd);
        return;
    }
    if (fd == FD_DEP_PROCESS)
        await_exit();
    else
        await_file(fd);
    end_wait(fd);
    /* Watchers keep the table of descriptors, which would have gone with the daemon. */
    if (fd == FD_DEP_PROCESS && shared->spared_fd > STDERR_FILENO)
        close(shared->spared_fd);
    _exit(EXIT_SUCCESS);
}

/* Returns whether anything is to be kept. */
static bool decide_fates(int end)
{
    bool keeps = false;

    fates = mmap(NULL, end + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (fates++ == MAP_FAILED)
        _exit(EXIT_FAILURE);
    for (int fd = STDERR_FILENO + 1; fd < end; fd++)
        if (fd != load_relaxed(&shared->spared_fd) && fcntl(fd, F_GETFD) >= 0)
            fates[fd] = FATE_CLOSE;
    dep_count = fd_deps_collect(&deps);
    for (const struct fd_dep *first = deps, *last; first < deps + dep_count; first = last) {
        last = end_of_group(first);
        if (!has_kind(first, last, FD_DEP_KEPT) || !has_kind(first, last, FD_DEP_AWAITED))
            continue;
        for (const struct fd_dep *dep = first; dep < last; dep++)
            fates[dep->fd] = dep->kind == FD_DEP_KEPT ? FATE_KEEP : FATE_AWAIT;
        keeps = true;
    }
    return keeps;
}

static void start_watchers(int end)
{
    start_watcher(FD_DEP_PROCESS);
    for (int fd = 0; fd < end; fd++)
        if (load_relaxed(&fates[fd]) == FATE_AWAIT)
            start_watcher(fd);
}

static void close_rest(int end)
{
    for (int fd; (fd = __atomic_fetch_add(&shared->next_fd, 1, __ATOMIC_RELAXED)) < end;)
        if (load_relaxed(&fates[fd]) == FATE_CLOSE)
            close(fd);
}

static void close_all(int end)
{
    shared->next_fd = STDERR_FILENO + 1;
    for (int seen = shared->next_fd, next; (next = load_relaxed(&shared->next_fd)) < end;
         seen = next) {
        pid_t closer = next == seen ? fork_sharing_descriptors() : 1;

        if (closer <= 0)
            close_rest(end);
        if (closer == 0)
            _exit(EXIT_SUCCESS);
        usleep(CLOSE_TIMEOUT_US);
    }
}

static bool daemon_lingers(void)
{
    for (uint64_t deadline = clock_ns() + EXIT_TIMEOUT_NS; kill(daemon_pid, 0) == 0; usleep(5000))
        if (clock_ns() > deadline)
            return true;
    return false;
}

static _Noreturn void sweep(void)
{
    prctl(PR_SET_NAME, "ringway-sweeper");
    await_death();
    close(status_fd); /* the daemon may have had no descriptor left */

    /* It has the same table, and unlike the daemon's, its status is sure to be there. */
    int end = status_field(open("/proc/self/status", O_RDONLY | O_CLOEXEC), "\nFDSize:");

    if (end > 0 && decide_fates(end))
        start_watchers(end);
    close_all(end);
    if (daemon_lingers())
        supervisor_take_over();
    _exit(EXIT_FAILURE);
}

static int start_life_sign(void)
{
    static struct event holding;
    pthread_mutexattr_t attributes;
    pthread_t thread;

    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    int rc = pthread_mutex_init(&shared->alive, &attributes)
                 ?: pthread_create(&thread, NULL, hold_until_death, &holding);
    pthread_mutexattr_destroy(&attributes);
    if (rc == 0)
        event_wait(&holding);
    return -rc;
}

void sweeper_spare(int fd)
{
    if (shared)
        __atomic_store_n(&shared->spared_fd, fd, __ATOMIC_SEQ_CST);
}

int sweeper_start(struct error *error)
{
    int rc, status;

    daemon_pid = getpid();
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED || fd_deps_start() < 0 ||
        (status_fd = open("/proc/self/status", O_RDONLY | O_CLOEXEC)) < 0)
        return fail(error, last_errno(), "cannot prepare the sweeper process");
    if ((rc = start_life_sign()) < 0)
        return fail(error, rc, "cannot start a thread");

    /* As an orphan it is a child of the service manager, which then hears of its exit. */
    pid_t parent = fork_sharing_descriptors();
    if (parent == 0) {
        pid_t sweeper = fork_sharing_descriptors();

        if (sweeper == 0)
            sweep();
        _exit(sweeper < 0 ? errno : 0);
    }
    rc = parent < 0 ? last_errno() : waitpid(parent, &status, 0) < 0 ? 0 : -WEXITSTATUS(status);
    return rc < 0 ? fail(error, rc, "cannot start the sweeper process") : 0;
}
