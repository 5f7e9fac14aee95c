/* Parses the daemon's command line. */
#pragma once

#include "target/flags.h"

/* Returns 1 when it has printed the help or the version, and there is nothing more to do. */
int flags_parse(int argc, char **argv, struct flags *flags, struct error *error);
