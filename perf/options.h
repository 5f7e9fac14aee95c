/* The command line of ringway-perf. Parsed once, then read by any thread. */
#pragma once

#include <sched.h>

#include "base/error.h"

#define SECTOR_BYTES 512
#define MAX_DEPTH 8192
#define MAX_RING_SIZE 32768
#define MAX_BATCH 256

/* Bits, so that a flag can name the commands that take it. */
enum command {
    COMMAND_VHOST = 1 << 0,
    COMMAND_BDEV = 1 << 1,
    COMMAND_NVME = 1 << 2,
};

struct options {
    enum command command;
    const char *command_name;
    char **operands;
    unsigned operand_count;

    uint64_t depth;
    uint64_t block_bytes;
    uint64_t size_bytes; /* 0: the whole disk */
    uint64_t misalign_bytes;
    double read_percent;
    double flush_percent;
    bool sequential;
    bool verify;
    uint64_t seed;

    double seconds; /* 0: until the count is reached */
    uint64_t count; /* 0: until the time is up */
    double warmup_seconds;
    double timeout_seconds;
    cpu_set_t cpus; /* may be empty */
    bool json;
    bool quiet;
    bool help;

    /* vhost */
    uint64_t queues;
    uint64_t ring_size;
    uint64_t batch;
    uint64_t rate; /* requests a second on each queue; 0: as many as it can */
    bool packed;
    bool no_indirect;
    bool no_event_idx;
    bool no_inflight;
    bool reconnect;
    bool interrupts;
    bool hugepages;
    bool pause;
    uint64_t watched_pid; /* 0: none */
    clockid_t watched_clock;
    bool scsi;
    uint64_t scsi_target, scsi_lun;

    /* bdev */
    uint64_t split;        /* 0: no split layer */
    uint64_t volume_depth; /* 0: no volume */

    /* nvme */
    uint64_t nsid; /* 0: the first that is active */
};

/* Parses the arguments from the command's name on. With `help` set, nothing else is valid. */
int options_parse(struct options *options, enum command command, int argc, char **argv,
                  struct error *error);

void options_print_help(enum command command);

static inline bool options_write(const struct options *options)
{
    return options->read_percent < 100;
}
