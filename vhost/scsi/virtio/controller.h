/* The vhost-user-scsi controller: virtio-scsi (virtio 1.2, 5.6) in front of vhost/scsi/. */
#pragma once

#include <linux/virtio_scsi.h>
#include <string.h>

#include "vhost/scsi/scsi.h"
#include "vhost/session/controller.h"

#define SCSI_CONTROL_QUEUE 0
#define SCSI_EVENT_QUEUE 1
#define SCSI_EVENTS_MAX 256

/* Changes that the guest has not been told of. The control lock's holder adds; reactors take. */
struct scsi_events {
    uint32_t added, taken;
    bool missed;
    uint32_t ring[SCSI_EVENTS_MAX];
};

struct vhost_scsi {
    struct scsi_port port;
    struct scsi_events events;
    /* Any thread, atomically. */
    uint64_t tickets; /* one for each task management function */
    uint32_t moves;   /* rises, and is odd while a request queue may be on no reactor */
    struct vhost_controller controller;
};

extern const struct vhost_device_ops vhost_scsi_ops;
extern const struct queue_handler scsi_request_handler, scsi_control_handler, scsi_event_handler;

/*
 * Creates a controller, with the control lock. With `delay`, its socket waits for
 * vhost_controller_listen().
 */
int vhost_scsi_create(const struct vhost_controller_options *options, bool delay,
                      struct error *error);
void vhost_scsi_announce(struct vhost_scsi *scsi, enum scsi_change change, unsigned target,
                         unsigned lun);

/*
 * These run on the reactor. It returns whether the first `bytes` of the writable buffers can take
 * an answer.
 */
bool vhost_scsi_can_answer(const struct vhost_request *request, size_t bytes);
uint8_t vhost_scsi_response(enum scsi_response response);

static inline struct vhost_scsi *scsi_of(const struct vhost_controller *controller)
{
    return container_of(controller, struct vhost_scsi, controller);
}

/* Returns the 8 bytes that address a LUN, the first as the lowest. */
static inline uint64_t scsi_address_at(const uint8_t *bytes)
{
    uint64_t address;

    memcpy(&address, bytes, sizeof(address));
    return address;
}

/* What is malformed gives a target or a LUN that cannot exist. */
static inline uint8_t addressed_target(uint64_t address)
{
    return (uint8_t)address == 1 ? (uint8_t)(address >> 8) : SCSI_TARGETS;
}

/* Byte 2 may have the bit of flat addressing, byte 3 is the LUN, and those after it are 0. */
static inline unsigned addressed_lun(uint64_t address)
{
    return address & ~0xff40ffffULL ? SCSI_LUNS : address >> 24;
}
