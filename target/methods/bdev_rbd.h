/*
 * What the methods for RBD bdevs and for their clusters share. All of this runs with the control
 * lock.
 */
#pragma once

#include "bdev/backends/rbd.h"
#include "target/methods/kinds.h"

/* Fills in the settings of the registered cluster that a call names, or else the call's own. */
int parse_ceph_settings(json_t *params, struct rbd_settings *settings, struct error *error);
/*
 * Returns a copy of a call's parameters with no nulls, and with no keys unless it is for the state.
 */
json_t *show_ceph_params(json_t *params);
/* Refuses a text that is empty or does not fit. */
int copy_ceph_text(char *to, size_t size, const char *what, const char *text, struct error *error);

/* Returns the name of a bdev that was created with this `cluster_name`, or NULL. */
const char *find_bdev_of_cluster(const char *cluster_name);
