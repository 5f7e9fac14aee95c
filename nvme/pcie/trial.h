/*
 * Blocking I/O with known contents, for the self-test. It is for nvme/ only.
 *
 * What a block should hold follows from its place and a stamp. Stamp 0 is all zeros.
 */
#pragma once

#include "nvme/pcie/controller.h"

#define TRIAL_BYTES (4 * MIB) /* of each buffer, and the least that a namespace must have */

struct trial {
    struct nvme_controller *controller;
    struct nvme_geometry geometry;
    char *shaped; /* for the caller's own commands */
    char *plain;  /* for trial_write() and trial_verify() */
    uint32_t last_stamp;
    unsigned reactor; /* whose queue is used */
    /* Optional. Called once, when the next commands have been sent. */
    int (*meanwhile)(struct trial *trial, struct error *error);
    bool hung; /* a command got no answer */
};

/* Returns a stamp that has not been used, and is never 0. */
uint32_t trial_new_stamp(struct trial *trial);
/*
 * These two write and check the contents of the blocks from `first_block` on. The segments are
 * aligned to 4 bytes.
 */
void trial_fill(const struct trial *trial, const struct iovec *iov, unsigned count,
                uint64_t first_block, uint32_t stamp);
int trial_compare(const struct trial *trial, const struct iovec *iov, unsigned count,
                  uint64_t first_block, uint32_t stamp, struct error *error);

/* Runs one command, whose `nsid` it sets. The driver's time-outs are its deadline. */
int trial_run(struct trial *trial, struct nvme_request request, struct error *error);
/* These use the simplest commands, one for each block, with a full queue. */
int trial_write(struct trial *trial, uint64_t first_block, uint32_t blocks, uint32_t stamp,
                struct error *error);
int trial_verify(struct trial *trial, uint64_t first_block, uint32_t blocks, uint32_t stamp,
                 struct error *error);
