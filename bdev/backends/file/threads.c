/*
 * A reactor wakes one thread for a batch. Before a thread begins a job, it sees to it that another
 * is there for the next: it wakes one, or starts one if none is idle.
 */
#include "bdev/backends/file/threads.h"

#include "base/clock.h"
#include "base/reactor.h"

#define STACK_BYTES (256 * KIB)
#define SPARE_NS (5 * NS_PER_S)
#define START_RETRY_NS (10 * NS_PER_MS)
/* Once hung files have this many threads together, each file still gets a few. */
#define ALL_THREADS_MAX 8192
#define THREADS_ASSURED 4

static unsigned all_threads;

static void *thread_main(void *argument);

/* With the lock, as are those below. */
static int add_thread(struct file_threads *threads)
{
    pthread_attr_t attributes;
    pthread_t thread;

    if (threads->count == FILE_THREADS_MAX ||
        (threads->count >= THREADS_ASSURED && load_relaxed(&all_threads) >= ALL_THREADS_MAX))
        return -EAGAIN;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    int rc = -pthread_create(&thread, &attributes, thread_main, threads);
    pthread_attr_destroy(&attributes);
    if (rc == 0) {
        threads->count++;
        threads->idle++;
        __atomic_fetch_add(&all_threads, 1, __ATOMIC_RELAXED);
    }
    return rc;
}

static bool has_job(struct file_threads *threads, enum job_kind kind)
{
    if (threads->excluded[kind])
        return false;
    if (!threads->taken[kind] && !mailbox_is_empty(&threads->posted[kind]))
        threads->taken[kind] = mailbox_take(&threads->posted[kind]);
    return threads->taken[kind];
}

static void run_job(struct file_threads *threads, enum job_kind kind)
{
    struct mail *job = threads->taken[kind];

    threads->taken[kind] = kind == JOB_BATCHED ? NULL : job->next;
    threads->excluded[kind] = kind != JOB_PARALLEL;
    if (--threads->idle == 0) {
        threads->all_busy_ns = clock_ns();
        add_thread(threads);
    } else if (has_job(threads, JOB_PARALLEL) || has_job(threads, JOB_BATCHED) ||
               has_job(threads, JOB_IN_ORDER)) {
        sem_post(&threads->wake);
    }
    pthread_mutex_unlock(&threads->lock);
    threads->perform(job, kind);
    pthread_mutex_lock(&threads->lock);
    threads->idle++;
    threads->excluded[kind] = false;
}

static void rest(struct file_threads *threads)
{
    uint64_t span_ns = has_job(threads, JOB_IN_ORDER) ? START_RETRY_NS
                       : threads->count > 1           ? SPARE_NS
                                                      : 0;
    struct timespec deadline = timespec_from_ns(clock_ns() + span_ns);

    pthread_mutex_unlock(&threads->lock);
    if (span_ns)
        sem_clockwait(&threads->wake, CLOCK_MONOTONIC, &deadline);
    else
        sem_wait(&threads->wake);
    pthread_mutex_lock(&threads->lock);
}

static void *thread_main(void *argument)
{
    struct file_threads *threads = argument;

    pthread_setname_np(pthread_self(), "file-worker");
    /* A request waits for this thread, which must not wait behind a busy vCPU while a reactor
     * sleeps. */
    reactors_share_cpus();
    pthread_mutex_lock(&threads->lock);
    while (!threads->stopping) {
        /* What an in-order job waits for needs another thread. */
        if (has_job(threads, JOB_IN_ORDER) && (threads->count > 1 || add_thread(threads) == 0))
            run_job(threads, JOB_IN_ORDER);
        else if (has_job(threads, JOB_BATCHED))
            run_job(threads, JOB_BATCHED);
        else if (has_job(threads, JOB_PARALLEL))
            run_job(threads, JOB_PARALLEL);
        else if (threads->idle > 1 && clock_ns() > threads->all_busy_ns + SPARE_NS)
            break;
        else
            rest(threads);
    }
    threads->idle--;
    __atomic_fetch_sub(&all_threads, 1, __ATOMIC_RELAXED);
    if (--threads->count == 0)
        pthread_cond_signal(&threads->all_gone);
    pthread_mutex_unlock(&threads->lock);
    return NULL;
}

int file_threads_start(struct file_threads *threads, void (*perform)(struct mail *, enum job_kind))
{
    *threads = (struct file_threads){.perform = perform,
                                     .lock = PTHREAD_MUTEX_INITIALIZER,
                                     .all_gone = PTHREAD_COND_INITIALIZER};
    sem_init(&threads->wake, 0, 0);
    pthread_mutex_lock(&threads->lock);
    int rc = add_thread(threads);
    pthread_mutex_unlock(&threads->lock);
    return rc;
}

void file_threads_stop(struct file_threads *threads)
{
    pthread_mutex_lock(&threads->lock);
    threads->stopping = true;
    for (unsigned i = 0; i < threads->count; i++)
        sem_post(&threads->wake);
    while (threads->count)
        pthread_cond_wait(&threads->all_gone, &threads->lock);
    pthread_mutex_unlock(&threads->lock);
    pthread_mutex_destroy(&threads->lock);
    pthread_cond_destroy(&threads->all_gone);
    sem_destroy(&threads->wake);
}
