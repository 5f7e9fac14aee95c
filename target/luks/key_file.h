/*
 * Key files. One is named by an absolute path, or by the name of a systemd credential. All of its
 * bytes are the passphrase, as for `cryptsetup --key-file`. Reactors must not call these functions.
 */
#pragma once

#include <sys/stat.h>

#include "bdev/layers/luks.h"

struct passphrase {
    char *bytes; /* from luks_secret_alloc(), with room for two more */
    size_t length;
};

/* Checks the form of a key file's name, and copies it. It touches no file. */
int key_file_parse(const char *given, char key_file[LUKS_KEY_FILE_BYTES], struct error *error);
/* Looks the file up, and may wait for a file system. `title` names what the key is for. */
int key_file_stat(const char *key_file, const char *title, struct stat *status,
                  struct error *error);
/*
 * Reads the file likewise. It refuses one that anyone but root and the daemon's user can read or
 * change.
 */
int key_file_read(const char *key_file, const char *title, struct passphrase *passphrase,
                  struct error *error);
/* Returns whether it has the form of a random key of 256 bits or more, which nobody could guess. */
bool passphrase_is_random(const struct passphrase *passphrase);
