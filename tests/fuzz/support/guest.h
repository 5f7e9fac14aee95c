/*
 * Plays an input as a guest, its front end and its drive, against real queues. seeds.py writes
 * the same format.
 *
 * Whatever the input does, no memory but the guest's is touched, every request is given back to its
 * pool once, and every queue drains. Until it scribbles on a ring or a record, each request must
 * also reach the driver exactly once, across restarts and crashes, and only a malformed request
 * may break a queue.
 */
#pragma once

#include "tests/fuzz/support/fuzz.h"
#include "vhost/session/controller.h"

#define GUEST_QUEUES_MAX 4

struct guest_device {
    struct {
        struct vhost_controller *controller;
        unsigned index;
    } queues[GUEST_QUEUES_MAX];
    unsigned queue_count;
    unsigned answer_bytes; /* a request with less room is malformed */
    bool crashes;          /* the input may kill the daemon, and damage in-flight records */
    void (*operate)(unsigned choice); /* optional: an operator's change, under load */
};

void guest_run(struct input *input, const struct guest_device *device);
bool guest_owns(const void *buffer, size_t bytes);
/* Takes a blk disk's options from the input, and runs the rest of it on that disk. */
void guest_run_blk(struct input *input, bool crashes);
