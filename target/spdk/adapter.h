/*
 * What lets SPDK's files and scripts run as they are. Each call of a client or of the configuration
 * file passes through here first, with the control lock.
 */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* Set by the flags, before there are threads. */
extern struct spdk_settings {
    enum {
        IDENTITY_BY_ORIGIN, /* SPDK's for what comes from SPDK */
        IDENTITY_RINGWAY,
        IDENTITY_SPDK,
    } identity;
    const char *allowed_methods; /* names with commas between, or NULL for all */
    bool ignores_config_errors;
} spdk_settings;

/*
 * Rewrites `params`, which may be any value or NULL, into what the handlers take.
 *
 * `from_spdk` belongs to one file or one connection, and starts as false. It turns true at the
 * first call that only a configuration saved by SPDK has. Those come before any disk.
 */
void spdk_adapt_call(const char *method, json_t *params, bool *from_spdk);
/* Returns whether --rpcs-allowed lets clients call this method. */
bool spdk_allows_method(const char *method);
/* Does the same, and fills in an error. As in SPDK, such a method is not found. */
int spdk_check_allowed(const char *method, struct error *error);
/* Takes the failure of a call in the configuration file. Logs it and returns true, to go on. */
bool spdk_forgives(const struct error *failure);
