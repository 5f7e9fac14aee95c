/* The first commands to a SCSI disk. */
#pragma once

#include "perf/queue.h"
#include "perf/run.h"

/* Asks the disk for its geometry through an idle queue, and so clears its unit attentions. */
int scsi_probe(struct queue *queue, const struct options *options, struct disk_geometry *geometry,
               struct error *error);
