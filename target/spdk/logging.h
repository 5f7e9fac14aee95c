/*
 * SPDK's names for the levels and the topics of the log. All of this runs with the control lock, or
 * before threads.
 */
#pragma once

#include "base/error.h"

/*
 * Switches the flags that match a shell pattern, or "all". It returns -EINVAL if it matches none.
 */
int spdk_log_switch(const char *pattern, bool on, struct error *error);
/* Takes DISABLED, ERROR, WARNING, NOTICE, INFO or DEBUG, in either case. */
int spdk_log_set_print_level(const char *name, struct error *error);
