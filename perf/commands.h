/* The commands of ringway-perf. Each is called on the main thread, and fills `run`. */
#pragma once

#include "perf/run.h"

int command_vhost(struct run *run, struct error *error);
int command_bdev(struct run *run, struct error *error);
