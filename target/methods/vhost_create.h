/*
 * What the methods that create controllers have in common. All of this runs with the control lock.
 */
#pragma once

#include "target/methods/kinds.h"
#include "target/methods/labels.h"

struct controller_request {
    struct vhost_controller_options *options;
    json_t *labels; /* may be NULL */
    bool exist_ok;
};

/*
 * Checks the request, and puts its labels in its options. Returns 0 if the controller is to be
 * created, or a negative errno. With `exist_ok`, returns 1 and sets `*existing` if there is one of
 * this name and kind already, and its common settings are those that are asked for.
 */
int controller_check_request(struct controller_request request, const struct vhost_device_ops *ops,
                             struct vhost_controller **existing, struct error *error);
/*
 * Fills in and returns the error for a repeated request that differs from the first in `setting`.
 */
int controller_refuse_repeat(const struct vhost_controller *controller, const char *setting,
                             struct error *error);
