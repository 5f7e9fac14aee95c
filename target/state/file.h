/*
 * The file of the saved state. Its first line is "ringway-state VERSION CRC", where CRC is the
 * CRC-32C of all that follows, in 8 hexadecimal digits. The rest is a configuration file.
 */
#pragma once

#include <jansson.h>

#include "base/error.h"

#define STATE_VERSION 1

/* Sets *subsystems to a list of {"subsystem": NAME, "config": CALLS}, or to NULL with no file. */
int state_file_read(const char *folder, json_t **subsystems, struct error *error);
/* Checks the contents of a file. */
int state_file_parse(const char *text, size_t bytes, json_t **subsystems, struct error *error);
/* Atomic and durable. */
int state_file_write(const char *folder, json_t *subsystems, struct error *error);
