/* What tells this host from others, and what no guest knows. Any thread but a reactor. */
#pragma once

#define HOST_ID_BYTES 128

/* $RINGWAY_HOST_ID, or else /etc/machine-id, which is read into `buffer`. "" if there is none. */
const char *host_id(char buffer[HOST_ID_BYTES]);
/* The kernel's UUID for the time from this boot to the next, as text. "" if it cannot be read. */
const char *boot_id(void);
