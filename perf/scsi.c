#include "perf/scsi.h"

#include <inttypes.h>
#include <stdio.h>

#define STATUS_RESERVATION_CONFLICT 0x18

uint32_t scsi_sense_of(const struct virtio_scsi_cmd_resp *response)
{
    const uint8_t *sense = response->sense;

    if ((sense[0] & 0x7f) >= 0x72)
        return (sense[1] & 0x0f) << 16 | sense[2] << 8 | sense[3];
    return (sense[2] & 0x0f) << 16 | sense[12] << 8 | sense[13];
}

int scsi_explain_command(const struct virtio_scsi_cmd_resp *response, const char *what,
                         struct error *error)
{
    uint32_t sense = scsi_sense_of(response);

    if (response->response)
        return fail(error, -EIO, "%s failed with response %u (%s)", what, response->response,
                    response->response == SCSI_RESPONSE_UNSET ? "never written: completed early"
                    : response->response == VIRTIO_SCSI_S_BAD_TARGET ? "there is no such target"
                                                                     : "see virtio 1.2, 5.6.6.1");
    if (response->status == SCSI_CHECK_CONDITION)
        return fail(error, -EIO, "%s failed with sense %02x/%02x/%02x", what, sense >> 16,
                    sense >> 8 & 0xff, sense & 0xff);
    if (response->status)
        return fail(error, -EIO, "%s failed with status %#x%s", what, response->status,
                    response->status == STATUS_RESERVATION_CONFLICT ? " (reservation conflict)"
                                                                    : "");
    return fail(error, -EIO, "%s left %u bytes untransferred", what, response->resid);
}

int scsi_explain(const struct virtio_scsi_cmd_resp *response, const struct io *io,
                 struct error *error)
{
    char what[64];

    snprintf(what, sizeof(what), "a %s at offset %" PRIu64, io_kind_name(io->kind), io->offset);
    return scsi_explain_command(response, what, error);
}
