/* What the rest of the daemon needs of RAID arrays. All of this runs with the control lock. */
#pragma once

#include "bdev/layers/raid.h"
#include "target/rpc/method.h"

/* These append the calls that would make an array again, as in target/methods/kinds.h. */
void save_raid_named(const char *name, json_t *calls);
void save_waiting_raids(json_t *calls);
void save_raid_options(json_t *calls);

/* Gives a new bdev to the array that waits for one of its name. */
void offer_to_raid(struct bdev *bdev);
/* After a change of an array: has it saved, and announces its bdev if that is not `before`. */
void raid_changed(struct raid *raid, const struct bdev *before);

/* Starts the thread that monitors the arrays, unless it runs. */
int raid_monitor_start(struct error *error);
/* It runs without the control lock. */
void raid_monitor_stop(void);
