/* Stands in for vhost/transport/own/transport.c: controllers get no sockets, and no thread starts.
 */
#include <linux/virtio_config.h>

#include "vhost/ring/protocol.h"
#include "vhost/transport/transport.h"

const struct transport_traits transport_traits = {
    .name = "own",
    .controllers_max = 500,
    .connections_max = 512,
    .queues_max = VHOST_QUEUES_MAX,
    .features = BIT(VIRTIO_F_ACCESS_PLATFORM),
    .protocol_features = PROTOCOL_MEM_SLOTS | PROTOCOL_RESET_DEVICE | PROTOCOL_STATUS,
};

int transport_start(struct error *error)
{
    return 0;
}

void transport_stop(void)
{
}

int transport_open(struct vhost_controller *controller, struct error *error)
{
    return 0;
}

void transport_close(struct vhost_controller *controller)
{
}

void transport_announce(struct vhost_controller *controller)
{
}
