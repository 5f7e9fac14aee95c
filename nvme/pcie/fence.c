#include "nvme/pcie/fence.h"

#include <string.h>

#include "nvme/pcie/device.h"

#define LISTED_MAX 256

static char listed[LISTED_MAX][PCI_ADDRESS_BYTES];
static unsigned count;
static bool list_allows, closed;

int pci_fence_add(const char *address, bool allows, struct error *error)
{
    if (count && allows != list_allows)
        return fail(error, -EINVAL, "give -A (--pci-allowed) or -B (--pci-blocked), not both");
    if (count == LISTED_MAX)
        return fail(error, -EINVAL, "at most %d PCI addresses can be listed", LISTED_MAX);
    if (pci_address_parse(address, listed[count], error) < 0)
        return error->code;
    list_allows = allows;
    count++;
    return 0;
}

void pci_fence_close(void)
{
    closed = true;
}

int pci_fence_check(const char *address, struct error *error)
{
    bool is_listed = false;

    for (unsigned i = 0; i < count; i++)
        is_listed |= strcmp(listed[i], address) == 0;
    if (!closed && is_listed == list_allows)
        return 0;
    return fail(error, -EPERM,
                "drive %s is kept out by the daemon's flag %s; change that, and restart", address,
                closed        ? "-u (--no-pci)"
                : list_allows ? "-A (--pci-allowed)"
                              : "-B (--pci-blocked)");
}
