/*
 * The file DIR/state. One thread at a time, with no lock.
 *
 * Its first line is "ringway-state 2 CRC", and its second a JSON list of entries, whose CRC-32C
 * that is. Each later line is "CRC LIST": one change, which is there whole or not at all. An entry
 * is {"kind", "spec", "store"?, "gone"?}, and replaces or removes the record with its identity.
 *
 * In version 1, the first line is followed by a configuration file, all of which the CRC covers.
 */
#pragma once

#include <jansson.h>

#include "base/error.h"

#define STATE_VERSION 2

/* Sets *entries to all entries in order, or to NULL if there is no file. */
int journal_read(const char *folder, json_t **entries, struct error *error);

/* Replaces the file with one that holds `list`, which is JSON text. Atomic and durable. */
int journal_rewrite(const char *folder, const char *list, struct error *error);
/* Appends a change durably. After a failure the journal wants a rewrite. */
int journal_append(const char *folder, const char *list, struct error *error);
/* Returns whether to rewrite next: the file's end is unknown, or changes are most of it. */
bool journal_wants_rewrite(void);
/* Has the file system promise the room for a change. With `first`, there is no file yet. */
int journal_reserve(const char *folder, bool first, struct error *error);
