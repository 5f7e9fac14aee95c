/* Prints the results of a finished run on standard output. */
#pragma once

#include "perf/run.h"

void report_text(const struct run *run);
void report_json(const struct run *run);
