#include "perf/scsi_probe.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"

#define ATTENTIONS_MAX 16
#define KEY_UNIT_ATTENTION 6

static int exchange(struct queue *queue, const struct options *options, const struct chain *chain,
                    struct error *error)
{
    uint64_t deadline = clock_ns() + (uint64_t)(options->timeout_seconds * NS_PER_S);
    bool indirect = !options->no_indirect;

    if (options->packed) {
        packed_add(&queue->packed, 0, chain, indirect);
        packed_publish(&queue->packed);
    } else {
        split_add(&queue->split, 0, chain, indirect);
        split_publish(&queue->split);
    }
    eventfd_write(queue->kick_fd, 1);
    while (!queue_has_used(queue, options->packed)) {
        if (clock_ns() > deadline)
            return fail(error, -ETIMEDOUT, "no SCSI command is answered; is this a blk socket?");
        usleep(100);
    }
    if (options->packed)
        packed_skip_used(&queue->packed, indirect ? 1 : chain->count);
    else
        split_take_used(&queue->split);
    return 0;
}

static uint8_t *probe_data(const struct queue *queue)
{
    return (uint8_t *)(queue->scsi.requests + queue->depth);
}

static int ask(struct queue *queue, const struct options *options, const char *name,
               const uint8_t cdb[16], uint32_t bytes, struct error *error)
{
    struct scsi_request *request = queue->scsi.requests;
    struct segment data = {(uintptr_t)probe_data(queue) + queue->guest_shift, bytes,
                           VRING_DESC_F_WRITE};
    struct chain chain;

    for (unsigned attempt = 0; attempt < ATTENTIONS_MAX; attempt++) {
        memcpy(request->header.cdb, cdb, 16);
        scsi_frame(&queue->scsi, 0, &data, queue->guest_shift, &chain);
        if (exchange(queue, options, &chain, error) < 0)
            return error->code;
        if (!request->response.response && !request->response.status)
            return 0;
        if (request->response.status != SCSI_CHECK_CONDITION ||
            scsi_sense_of(&request->response) >> 16 != KEY_UNIT_ATTENTION)
            break;
    }
    return scsi_explain_command(&request->response, name, error);
}

int scsi_probe(struct queue *queue, const struct options *options, struct disk_geometry *geometry,
               struct error *error)
{
    static const uint8_t read_capacity[16] = {0x9e, 0x10, [13] = 32};
    static const uint8_t mode_sense[16] = {0x1a, 0x08, 0x3f, 0, 255};
    struct {
        uint64_t last_lba;
        uint32_t sector_bytes;
    } capacity;

    if (ask(queue, options, "READ CAPACITY", read_capacity, 32, error) < 0)
        return error->code;
    memcpy(&capacity, probe_data(queue), sizeof(capacity));
    if (ask(queue, options, "MODE SENSE", mode_sense, 255, error) < 0)
        return error->code;

    uint32_t sector_bytes = be32toh(capacity.sector_bytes);
    if (!is_power_of_two(sector_bytes))
        return fail(error, -ENOTSUP, "the disk's blocks have %u bytes", sector_bytes);
    *geometry = (struct disk_geometry){
        .size_bytes = (be64toh(capacity.last_lba) + 1) * sector_bytes,
        .sector_bytes = sector_bytes,
        .read_only = probe_data(queue)[2] & 0x80,
    };
    return 0;
}
