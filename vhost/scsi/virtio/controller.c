/* The life cycle of a SCSI controller. Its configuration space is the front end's business. */
#include "vhost/scsi/virtio/controller.h"

#include <stdlib.h>

static const struct queue_handler *handler(struct vhost_controller *controller, unsigned index)
{
    const struct scsi_port *port = &scsi_of(controller)->port;

    vhost_controller_hold(controller, (struct queue_hold){load_relaxed(&port->paid_at),
                                                          load_relaxed(&port->qos_changes)});
    return index == SCSI_CONTROL_QUEUE ? &scsi_control_handler
           : index == SCSI_EVENT_QUEUE ? &scsi_event_handler
                                       : &scsi_request_handler;
}

static void destroy(struct vhost_controller *controller)
{
    scsi_port_clear(&scsi_of(controller)->port);
    free(scsi_of(controller));
}

static int check_delete(struct vhost_controller *controller, struct error *error)
{
    for (unsigned i = 0; i < SCSI_TARGETS; i++) {
        const struct scsi_target *target = scsi_of(controller)->port.targets[i];

        for (const struct scsi_lun *lun = scsi_next_lun(target, 0); lun;
             lun = scsi_next_lun(target, lun->number + 1))
            if (scsi_check_unstuck(lun, error) < 0)
                return error->code;
    }
    return 0;
}

const struct vhost_device_ops vhost_scsi_ops = {
    .kind = "scsi", .handler = handler, .destroy = destroy, .check_delete = check_delete};

static void on_changed(struct scsi_port *port, enum scsi_change change, unsigned target,
                       unsigned number)
{
    struct vhost_scsi *scsi = container_of(port, struct vhost_scsi, port);
    uint64_t nodes = 0;

    for (unsigned i = 0; i < SCSI_TARGETS; i++)
        for (const struct scsi_lun *lun = scsi_next_lun(port->targets[i], 0); lun;
             lun = scsi_next_lun(port->targets[i], lun->number + 1))
            nodes |= lun->bdev->numa_nodes;
    store_relaxed(&scsi->controller.numa_nodes, nodes);
    vhost_scsi_announce(scsi, change, target, number);
}

int vhost_scsi_create(const struct vhost_controller_options *options, bool delay,
                      struct error *error)
{
    struct vhost_scsi *scsi = must_alloc(sizeof(*scsi));
    struct vhost_controller *controller = &scsi->controller;
    int rc;

    scsi->port.name = controller->name;
    scsi->port.migratable = options->migratable;
    scsi->port.vms = &controller->vms;
    scsi->port.changed = on_changed;
    controller->ops = &vhost_scsi_ops;
    controller->is_exclusive = true;
    controller->features = BIT(VIRTIO_SCSI_F_HOTPLUG) | BIT(VIRTIO_SCSI_F_CHANGE);
    /* QEMU lets a guest choose packed rings whether or not they were offered. */
    controller->tolerated_features = options->packed_ring ? 0 : BIT(VIRTIO_F_RING_PACKED);
    controller->delayed = delay;
    if ((rc = vhost_controller_init(controller, options, error)) < 0 ||
        (rc = vhost_controller_publish(controller, error)) < 0)
        destroy(controller);
    return rc;
}
