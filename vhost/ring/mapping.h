/*
 * Memory shared with a front end, which can shrink the file under us, or run out of hugepages.
 * A touch of a missing page would end the daemon with SIGBUS. Here it gets a private page of
 * zeros instead, and the mapping is marked as lost.
 *
 * Never on a reactor, except mapping_is_lost() and mapping_faults: unmapping a guest takes long.
 */
#pragma once

#include "base/error.h"

struct mapping;

/* Grows with each loss, so that a poller need look at only one word. */
extern uint64_t mapping_faults;

void mapping_guard_install(void);

/* Returns where `offset` is mapped. Refuses a range that the file does not cover. */
void *mapping_of_file(struct mapping **mapping, int fd, uint64_t offset, uint64_t bytes,
                      struct error *error);
/* Maps the pages of `shared` a second time, for when there is no descriptor. */
void *mapping_of_mapping(struct mapping **mapping, void *shared, size_t bytes, struct error *error);
/* Both of these accept NULL. */
void mapping_free(struct mapping *mapping);
bool mapping_is_lost(const struct mapping *mapping);
