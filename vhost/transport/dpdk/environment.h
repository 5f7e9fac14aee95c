/* Starts DPDK's environment, with as little of it as librte_vhost can run on. */
#pragma once

#include "base/error.h"

/* Starts it, with no need of root, hugepages or files, and routes DPDK's warnings to our log. */
int dpdk_start(struct error *error);
