/*
 * Copies one disk onto another, each thread a stripe of it:
 *
 *     ringway-copy uring:from.img aio:to.img
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ringway.h>

#define THREADS 2
#define DEPTH 8
#define CHUNK_BYTES ((uint64_t)128 * 1024)

static struct ringway_disk *source, *target;

struct worker {
    pthread_t thread;
    struct ringway_channel *channel;
    uint64_t next; /* the offset of its next chunk */
};

static void check(int rc)
{
    if (rc < 0) {
        fprintf(stderr, "ringway-copy: %s\n", ringway_error());
        exit(EXIT_FAILURE);
    }
}

/* Polls until a request has ended, and returns its cookie. */
static struct ringway_request *await_one(struct ringway_channel *channel)
{
    struct ringway_completion completion;

    while (!ringway_poll(channel, &completion, 1))
        ;
    if (completion.status < 0) {
        fprintf(stderr, "ringway-copy: a request failed: %s\n", strerror(-completion.status));
        exit(EXIT_FAILURE);
    }
    return completion.cookie;
}

/* Returns false if no chunk is left. */
static bool read_next(struct worker *worker, struct ringway_request *request)
{
    uint64_t size = ringway_geometry(source).size;

    if (worker->next >= size)
        return false;
    request->disk = source;
    request->op = RINGWAY_READ;
    request->offset = worker->next;
    request->length = size - worker->next < CHUNK_BYTES ? size - worker->next : CHUNK_BYTES;
    worker->next += THREADS * CHUNK_BYTES;
    check(ringway_submit(worker->channel, request));
    return true;
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct ringway_request requests[DEPTH];
    char *buffers = ringway_alloc(DEPTH * CHUNK_BYTES);
    unsigned busy = 0;

    check(buffers ? ringway_channel_open(DEPTH, &worker->channel) : -1);
    for (unsigned i = 0; i < DEPTH; i++) {
        requests[i] =
            (struct ringway_request){.buffer = buffers + i * CHUNK_BYTES, .cookie = &requests[i]};
        busy += read_next(worker, &requests[i]);
    }
    while (busy) {
        struct ringway_request *request = await_one(worker->channel);

        if (request->op == RINGWAY_READ) {
            request->disk = target;
            request->op = RINGWAY_WRITE;
            check(ringway_submit(worker->channel, request));
        } else if (!read_next(worker, request)) {
            busy--;
        }
    }
    check(ringway_submit(worker->channel, &(struct ringway_request){target, RINGWAY_FLUSH}));
    await_one(worker->channel);
    ringway_channel_close(worker->channel);
    ringway_free(buffers, DEPTH * CHUNK_BYTES);
    return NULL;
}

int main(int argc, char **argv)
{
    struct worker workers[THREADS];

    if (argc != 3) {
        fprintf(stderr, "usage: ringway-copy FROM TO, each like uring:PATH or aio:PATH\n");
        return EXIT_FAILURE;
    }
    check(ringway_start(THREADS));
    check(ringway_create("source", argv[1], true));
    check(ringway_create("target", argv[2], false));
    check(ringway_open("source", &source));
    check(ringway_open("target", &target));
    if (ringway_geometry(target).size < ringway_geometry(source).size) {
        fprintf(stderr, "ringway-copy: %s is smaller than %s\n", argv[2], argv[1]);
        return EXIT_FAILURE;
    }
    for (unsigned i = 0; i < THREADS; i++) {
        workers[i].next = i * CHUNK_BYTES;
        if (pthread_create(&workers[i].thread, NULL, work, &workers[i]) != 0)
            abort();
    }
    for (unsigned i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    ringway_close(source);
    ringway_close(target);
    check(ringway_stop());
    return EXIT_SUCCESS;
}
