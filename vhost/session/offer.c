/* A front end asks only once, as it connects, whether a disk can migrate. */
#include <string.h>

#include "vhost/ring/protocol.h"
#include "vhost/session/admission.h"
#include "vhost/session/controller.h"
#include "vhost/transport/transport.h"

int vhost_controller_offer_migration(struct vhost_controller *controller, bool offered,
                                     struct error *error)
{
    if (offered ? controller->features & FEATURE_LOG_ALL : !controller->offers_for_now)
        return 0;
    if (strcmp(transport_traits.name, "own") != 0)
        return fail(error, -ENOTSUP,
                    "with --transport %s, controller '%s' can migrate only if it was created with "
                    "'migratable'",
                    transport_traits.name, controller->name);
    admission_hang_up(controller);
    vhost_controller_pause(controller);
    controller->features ^= FEATURE_LOG_ALL;
    controller->offers_for_now = offered;
    /* One that has connected meanwhile may have had the old offer. */
    admission_hang_up(controller);
    vhost_controller_resume(controller);
    return 0;
}
