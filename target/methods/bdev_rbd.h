/* What the methods for RBD bdevs and for their clusters share. With the control lock. */
#pragma once

#include "bdev/backends/rbd.h"
#include "target/methods/kinds.h"

/* From a call's parameters: those of a registered cluster that it names, or else its own. */
int parse_ceph_settings(json_t *params, struct rbd_settings *settings, struct error *error);
/* A copy of a call's parameters with no nulls, and with no keys unless it is for the state. */
json_t *show_ceph_params(json_t *params);
/* Refuses a text that is empty or does not fit. */
int copy_ceph_text(char *to, size_t size, const char *what, const char *text, struct error *error);

/* The name of a bdev that was created with this `cluster_name`, or NULL. */
const char *find_bdev_of_cluster(const char *cluster_name);
