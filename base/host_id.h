/*
 * What tells this host from others, and what no guest knows. Reactors must not call these
 * functions.
 */
#pragma once

#define HOST_ID_BYTES 128

/*
 * Returns $RINGWAY_HOST_ID, or else /etc/machine-id, which is read into `buffer`. It returns "" if
 * there is neither.
 */
const char *host_id(char buffer[HOST_ID_BYTES]);
/* Returns the kernel's UUID for the time from this boot to the next, or "" if it cannot be read. */
const char *boot_id(void);
