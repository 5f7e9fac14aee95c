/* These faults are the ones that Linux 6.12 and SPDK know of, and that concern what we send. */
#include "nvme/core/quirks.h"

#define ANY 0xffff

const char *const nvme_quirk_names[NVME_QUIRKS] = {
    "no_write_zeroes",           "no_sgl",         "wait_after_disable",
    "wait_after_function_reset", "no_descriptors", "shared_identifiers"};

static const struct model {
    uint16_t vendor_id, device_id;
    enum nvme_quirk quirk;
} models[] = {
    {0x144d, 0xa809, NVME_QUIRK_NO_WRITE_ZEROES}, /* Samsung MZALQ256HBJD */
    {0x144d, 0xa80b, NVME_QUIRK_NO_WRITE_ZEROES}, /* Samsung PM9B1 */
    {0x144d, 0xa822, NVME_QUIRK_NO_WRITE_ZEROES}, /* Samsung PM1725a */
    {0x15b7, 0x2001, NVME_QUIRK_NO_WRITE_ZEROES}, /* SanDisk Skyhawk */
    {0x1987, 0x5019, NVME_QUIRK_NO_WRITE_ZEROES}, /* Phison E19 */
    {0x1987, 0x5021, NVME_QUIRK_NO_WRITE_ZEROES}, /* Phison E21 */
    {0x1c5c, 0x1504, NVME_QUIRK_NO_WRITE_ZEROES}, /* SK hynix PC400 */
    {0x1c5c, 0x1d59, NVME_QUIRK_NO_WRITE_ZEROES}, /* SK hynix BC901 */
    {0x1cc4, 0x6302, NVME_QUIRK_NO_WRITE_ZEROES}, /* UMIS */
    {0x1cc4, 0x6303, NVME_QUIRK_NO_WRITE_ZEROES},
    {0x1d97, 0x2263, NVME_QUIRK_NO_WRITE_ZEROES}, /* SPCC */
    {0x2646, 0x5016, NVME_QUIRK_NO_WRITE_ZEROES}, /* Kingston OM3 and OM8 */
    {0x2646, 0x5018, NVME_QUIRK_NO_WRITE_ZEROES},
    {0x2646, 0x501a, NVME_QUIRK_NO_WRITE_ZEROES},
    {0x2646, 0x501b, NVME_QUIRK_NO_WRITE_ZEROES},
    {0x2646, 0x501e, NVME_QUIRK_NO_WRITE_ZEROES},
    {0x2646, 0x502f, NVME_QUIRK_NO_WRITE_ZEROES},
    {0x8086, 0x5845, NVME_QUIRK_NO_WRITE_ZEROES}, /* old QEMU */
    {0x8086, 0xf1a5, NVME_QUIRK_NO_WRITE_ZEROES}, /* Intel 600p and P3100 */

    {0x19e5, ANY, NVME_QUIRK_NO_SGL}, /* Huawei */

    {0x144d, 0xa821, NVME_QUIRK_WAIT_AFTER_DISABLE}, /* Samsung PM1725 */
    {0x144d, 0xa822, NVME_QUIRK_WAIT_AFTER_DISABLE}, /* Samsung PM1725a */
    {0x144d, 0xa826, NVME_QUIRK_WAIT_AFTER_DISABLE}, /* Samsung */
    {0x1bb1, 0x0100, NVME_QUIRK_WAIT_AFTER_DISABLE}, /* Seagate Nytro */
    {0x1c58, 0x0003, NVME_QUIRK_WAIT_AFTER_DISABLE}, /* HGST */
    {0x1c58, 0x0023, NVME_QUIRK_WAIT_AFTER_DISABLE}, /* WDC SN200 */
    {0x1c5f, 0x0540, NVME_QUIRK_WAIT_AFTER_DISABLE}, /* Memblaze PBlaze4 */

    {0x8086, 0x0953, NVME_QUIRK_WAIT_AFTER_FUNCTION_RESET}, /* Intel 750 and P3500 to P3700 */
    {0x8086, 0x0a53, NVME_QUIRK_WAIT_AFTER_FUNCTION_RESET}, /* Intel P3520 */
    {0x8086, 0x0a54, NVME_QUIRK_WAIT_AFTER_FUNCTION_RESET}, /* Intel P4500 and P4600 */

    {0x126f, 0x2263, NVME_QUIRK_NO_DESCRIPTORS}, /* Silicon Motion */
    {0x1b4b, 0x1092, NVME_QUIRK_NO_DESCRIPTORS}, /* Lexar */
    {0x1bb1, 0x0100, NVME_QUIRK_NO_DESCRIPTORS}, /* Seagate Nytro */

    /* Any other drive's are found out when they meet. */
    {0x1344, 0x6001, NVME_QUIRK_SHARED_IDENTIFIERS}, /* Micron Nitro */
    {0x144d, 0xa802, NVME_QUIRK_SHARED_IDENTIFIERS}, /* Samsung SM953 */
    {0x8086, 0x0a54, NVME_QUIRK_SHARED_IDENTIFIERS}, /* Intel P4500 and P4600 */
};

unsigned nvme_quirks_of(uint16_t vendor_id, uint16_t device_id)
{
    unsigned quirks = 0;

    for (const struct model *model = models; model < models + ARRAY_SIZE(models); model++)
        if (model->vendor_id == vendor_id &&
            (model->device_id == ANY || model->device_id == device_id))
            quirks |= model->quirk;
    return quirks;
}
