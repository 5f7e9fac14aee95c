/* The commands of ringway-perf. Each is called on the main thread, and fills `run`. */
#pragma once

#include "perf/run.h"

int command_vhost(struct run *run, struct error *error);
int command_bdev(struct run *run, struct error *error);
int command_nvme(struct run *run, struct error *error);

/* Starts a reactor on each of `cpus`, or else one on the present CPU. */
int start_polling_reactors(cpu_set_t cpus, struct error *error);
