/*
 * A file's own threads, for all that may block. So a file that hangs holds up no other, and takes
 * nothing that others need. There is one while the file is idle, and more while they are all busy.
 */
#pragma once

#include <semaphore.h>

#include "base/reactor.h"

#define FILE_THREADS_MAX 64

enum job_kind {
    JOB_PARALLEL,
    JOB_BATCHED,  /* all that wait are performed as one list, and one list at a time */
    JOB_IN_ORDER, /* one at a time. It may wait for the other kinds */
    JOB_KINDS,
};

struct file_threads {
    void (*perform)(struct mail *job, enum job_kind kind);
    sem_t wake;
    struct mailbox posted[JOB_KINDS];

    pthread_mutex_t lock; /* never held over a job, and never by a reactor */
    pthread_cond_t all_gone;
    struct mail *taken[JOB_KINDS];
    unsigned count, idle;
    uint64_t all_busy_ns;     /* when none was last idle */
    bool excluded[JOB_KINDS]; /* by one that is running */
    bool stopping;
};

/* These run off the reactors. Stopping needs every job to have been performed. */
int file_threads_start(struct file_threads *threads, void (*perform)(struct mail *, enum job_kind));
void file_threads_stop(struct file_threads *threads);

/* It runs on a reactor. */
static inline void file_threads_post(struct file_threads *threads, struct mail *job,
                                     enum job_kind kind)
{
    if (mailbox_post(&threads->posted[kind], job))
        sem_post(&threads->wake);
}
