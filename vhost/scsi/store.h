/* Keeps reservations across restarts, in a file for each disk that has any. */
#pragma once

#include "vhost/scsi/scsi.h"

struct reservations;

/*
 * These are called before there are disks, and after. The files go into a folder within
 * `state_dir`.
 */
int scsi_store_open(const char *state_dir, struct error *error);
void scsi_store_close(void);
/* Any thread may call it. */
bool scsi_store_is_open(void);

/* Leaves `state` alone when nothing is stored. It runs off the reactors. */
int scsi_store_load(const struct bdev *bdev, struct reservations *state, struct error *error);

/*
 * Has another thread make the disk's proposed state durable. Then `next` runs on this reactor, with
 * the result in io.status. It runs on a reactor, under the command's barrier.
 */
void scsi_store_save(struct scsi_command *command, void (*next)(struct scsi_command *));
