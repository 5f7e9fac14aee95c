/* What the methods for moves and for migrations share. All of this runs with the control lock. */
#pragma once

#include "bdev/jobs/job.h"
#include "target/methods/bdev_lvol.h"

/*
 * Finds the layer STORE/NAME of the move with this id, which need not be a bdev, and claims its
 * store.
 */
struct lvol *find_transit(const char *alias, const char *id, struct error *error);
/* Returns the job through which another host is writing this layer, or NULL. */
struct job *receiving_job(const struct lvol *lvol);
/* Ends the export that another host writes this layer through, if there is one. */
void stop_receiving(struct lvol *lvol);
