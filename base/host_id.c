#include "base/host_id.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

const char *host_id(char buffer[HOST_ID_BYTES])
{
    const char *id = getenv("RINGWAY_HOST_ID")
                         ?: read_line("/etc/machine-id", buffer, HOST_ID_BYTES) == 0 ? buffer
                                                                                     : "";

    /* That is what systemd leaves in an image that has yet to boot. */
    return strcmp(id, "uninitialized") == 0 ? "" : id;
}

static char this_boot[HOST_ID_BYTES];

static void read_boot_id(void)
{
    if (read_line("/proc/sys/kernel/random/boot_id", this_boot, sizeof(this_boot)) < 0)
        this_boot[0] = '\0';
}

const char *boot_id(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, read_boot_id);
    return this_boot;
}
