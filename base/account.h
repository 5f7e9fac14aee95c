/*
 * Finds the host's users and groups, by name or by number. Once there are threads, the caller holds
 * the control lock.
 */
#pragma once

#include <sys/types.h>

#include "base/error.h"

int account_find_user(const char *text, uid_t *uid, struct error *error);
int account_find_group(const char *text, gid_t *gid, struct error *error);
