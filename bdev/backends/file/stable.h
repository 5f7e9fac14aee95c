/*
 * Storage that computes a checksum, parity or a digest from the caller's pages needs them to keep
 * still during direct I/O. A guest's need not: it may change a page that is being written, or give
 * one page for several blocks of a read. The block would then be unreadable, or the read would
 * fail. All of this runs off the reactors.
 */
#pragma once

#include <stdbool.h>

/* Returns whether the storage under an open file or block device is of that kind. */
bool needs_stable_pages(int fd);
