#include "nvme/core/status.h"

#include <stdio.h>
#include <string.h>

#include "nvme/core/spec.h"

static const struct meaning {
    uint16_t code;
    int error_number;
    const char *name;
} meanings[] = {
    {0x001, EOPNOTSUPP, "invalid opcode"},
    {0x002, EIO, "invalid field"},
    {0x004, EIO, "data transfer error"},
    {0x006, EIO, "internal error"},
    {0x007, EIO, "aborted"},
    {0x00b, ENODEV, "invalid namespace or format"},
    {0x020, EROFS, "namespace is write-protected"},
    {0x022, EIO, "data was damaged in transit"},
    {0x080, EIO, "block out of range"},
    {0x081, ENOSPC, "capacity exceeded"},
    {0x082, EIO, "namespace not ready"},
    {0x182, EROFS, "range is read-only"},
    {0x280, EIO, "write fault"},
    {0x281, EIO, "unrecovered read error"},
    {0x286, EACCES, "access denied"},
    {0, EIO, "error"},
};

static const struct meaning *meaning_of(int status)
{
    const struct meaning *meaning = meanings;

    while (meaning->code && meaning->code != NVME_STATUS_CODE(status))
        meaning++;
    return meaning;
}

int nvme_status_errno(int status)
{
    return status <= 0 ? status : -meaning_of(status)->error_number;
}

const char *nvme_status_text(int status, char text[NVME_STATUS_TEXT_BYTES])
{
    if (status <= 0)
        snprintf(text, NVME_STATUS_TEXT_BYTES, "%s",
                 status == -ETIMEDOUT ? "no answer in time" : strerror(-status));
    else
        snprintf(text, NVME_STATUS_TEXT_BYTES, "%s (status %#05x)", meaning_of(status)->name,
                 NVME_STATUS_CODE(status));
    return text;
}

int nvme_check(int status, const char *drive, const char *command, struct error *error)
{
    char text[NVME_STATUS_TEXT_BYTES];

    if (status == 0)
        return 0;
    return fail(error, status < 0 ? status : -EIO, "drive %s: %s failed: %s", drive, command,
                nvme_status_text(status, text));
}
