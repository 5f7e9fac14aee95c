/*
 * What a LUN of SPDK's vhost tells its guest that it is, byte for byte, for disks that have moved
 * from there. udev makes the names in /dev/disk/by-id of it. All comes from the kind of the bdev
 * and from its name, or from the LUN's serial if that was chosen. Any thread may use this.
 */
#pragma once

#include "vhost/scsi/scsi.h"

/* Fills in the vendor, the product and the revision: bytes 8 to 35 of the standard INQUIRY data. */
void spdk_identity_names(const struct scsi_lun *lun, uint8_t names[28]);
/* Returns the length of the serial number, which it terminates. */
size_t spdk_identity_serial(const struct scsi_lun *lun, char serial[SCSI_SERIAL_BYTES_MAX + 1]);
/*
 * Fills in the logical unit's designators for the Device Identification page, and returns their
 * length.
 */
size_t spdk_identity_designators(const struct scsi_lun *lun, uint8_t *data);
