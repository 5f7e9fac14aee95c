/*
 * The numbers by which operators name reactors. An lcore is the CPU of the same number, unless a
 * map says otherwise, as the flag --lcores of DPDK's programs does.
 */
#pragma once

#include "base/reactor.h"

/*
 * Takes a map such as "0-1", "0@2,1@3" or "(0-1)@(4-7)", and gives the CPUs for reactors. A reactor
 * is pinned, so each lcore gets the first CPU of its set that no other has yet, or else shares the
 * reactor of the first. It runs before there are threads.
 */
int lcores_map(const char *text, cpu_set_t *cpus, struct error *error);
/* Returns the reactor of an lcore, or NULL when it has none. Any thread may call it. */
struct reactor *reactor_of_lcore(uint64_t lcore);
/* Returns the lowest lcore on a reactor's CPU. Any thread may call it. */
int lcore_of_cpu(int cpu);
