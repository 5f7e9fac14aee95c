/* The method that tests an expendable NVMe drive. */
#include "base/control.h"
#include "base/log.h"
#include "nvme/pcie/fence.h"
#include "nvme/pcie/selftest.h"
#include "target/methods/bdev_nvme.h"

/** @section NVMe drives (nvme.md) */

static void report(void *list, const char *check, enum nvme_verdict verdict, const char *detail,
                   unsigned quirk)
{
    static const char *const results[] = {"passed", "skipped", "failed", "not run"};

    json_array_append_new(list, json_pack("{ss ss ss? ss?}", "check", check, "result",
                                          results[verdict], "detail", detail, "quirk",
                                          quirk ? nvme_quirk_names[__builtin_ctz(quirk)] : NULL));
}

/**
 * Overwrite a namespace to test a drive. `destroy` is the drive's serial number.
 *
 * @param quirks (list of strings)
 * @returns list[NvmeCheck]: a list: check, result (`passed`, `skipped`, `failed`, `not run`),
 *     detail, quirk
 * @python traddr
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_nvme_selftest)
{
    char address[PCI_ADDRESS_BYTES];
    struct nvme_selftest test = {address, .report = report};
    const char *address_text;
    json_t *quirks = NULL;

    if (!rpc_parse(params, error, REQUIRED("traddr", &address_text),
                   REQUIRED("destroy", &test.serial), OPTIONAL("nsid", &test.nsid),
                   OPTIONAL("quirks", &quirks)) ||
        !parse_quirks(quirks, &test.quirks, error) ||
        pci_address_parse(address_text, address, error) < 0 ||
        pci_fence_check(address, error) < 0 || nvme_claim_bus(error) < 0 ||
        nvme_drive_check_unused(address, error) < 0)
        return NULL;

    test.context = json_array();
    CONTROL_UNLOCKED("the drive's self-test");
    if (nvme_selftest(&test, error) < 0) {
        json_decref(test.context);
        return NULL;
    }
    log_warning("drive %s has had its self-test, which has overwritten a namespace", address);
    return test.context;
}
