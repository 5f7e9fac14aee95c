/* Stands in for vhost/transport/: controllers get no sockets, and DPDK is not linked. */
#include "vhost/transport.h"

int transport_start(struct error *error)
{
    return 0;
}

int transport_listen(struct vhost_controller *controller, gid_t group, struct error *error)
{
    return 0;
}

void transport_close(struct vhost_controller *controller)
{
}

unsigned transport_list_sessions(const struct vhost_controller *controller,
                                 struct session_summary sessions[CONTROLLER_SESSIONS_MAX])
{
    return 0;
}

void transport_wake(void)
{
}
