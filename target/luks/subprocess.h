/*
 * All work on LUKS headers and passphrases is done by libcryptsetup, in a short-lived process of
 * its own: this program, started again under another name. So the daemon never holds a passphrase
 * and parses no header, and a header that asks for too much costs only that process.
 *
 * The process gets a file in memory, as large as the bdev, that has a copy of the bdev's start. It
 * may change that copy.
 */
#pragma once

#include "bdev/layers/luks.h"

/* Of a bdev, this much is looked at. It is the size of cryptsetup's LUKS2 header. */
#define LUKS_HEADER_BYTES_MAX (16 * MIB)
/* Where the data starts behind a header that Ringway makes. */
#define LUKS_OWN_HEADER_BYTES (2 * MIB)
#define LUKS_SUBPROCESS_CPU_S 60

enum luks_action {
    LUKS_UNLOCK,
    LUKS_INSPECT, /* finds only the geometry, and needs no key */
    LUKS_FORMAT,
    LUKS_ADD_KEY,    /* gives `other_key_file` a slot, unless it has one */
    LUKS_REMOVE_KEY, /* destroys each slot that `other_key_file` opens */
};

struct luks_command {
    enum luks_action action;
    char title[NAME_BYTES]; /* for messages */
    char key_file[LUKS_KEY_FILE_BYTES], other_key_file[LUKS_KEY_FILE_BYTES];
    uint32_t version, sector_bytes; /* for LUKS_FORMAT */
};

/* It belongs in memory from luks_secret_alloc(). */
struct luks_outcome {
    struct luks_geometry geometry;
    struct luks_key key; /* with LUKS_UNLOCK */
    /* The size of one copy of the metadata. LUKS2 has a second behind it. */
    uint64_t metadata_bytes;
};

/*
 * Waits for a turn, as only a few such processes run at once, and then for the process, for at most
 * five minutes or until the daemon stops. It runs without the control lock.
 */
int luks_run_command(const struct luks_command *command, int image, struct luks_outcome *outcome,
                     struct error *error);

/* The program to start. One that never calls luks_subprocess_main() must name a ringwayd here. */
extern const char *luks_subprocess_program;

/* main() calls this first. In such a subprocess it runs the command and exits; else it returns. */
void luks_subprocess_main(char **argv);

/* slots.c, in that process. */
int luks_execute_command(const struct luks_command *command, int image,
                         struct luks_outcome *outcome, struct error *error);
