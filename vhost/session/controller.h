/*
 * A controller: a socket that VMs connect to, and what is common to every kind of device behind
 * it. These functions need the control lock (base/control.h).
 */
#pragma once

#include "vhost/session/device.h"

extern TAILQ_HEAD(vhost_controller_list, vhost_controller) vhost_controllers;

enum controller_event {
    CONTROLLER_CREATED,
    CONTROLLER_DELETED,
    CONTROLLER_STOPPED, /* it goes only because the daemon does */
};

/*
 * An optional hook that is told of each controller's creation and end. At the end, the controller
 * has no I/O in flight and is about to be freed.
 */
extern void (*vhost_controller_observer)(struct vhost_controller *controller,
                                         enum controller_event event);

/* Starts the vhost layer, once the reactors run. Sockets go into `socket_dir`, open to `group`. */
int vhost_start(const char *socket_dir, gid_t group, struct error *error);
/* Drains and deletes every controller, connected or not. */
void vhost_stop(void);

/* Sets `path` to where a controller with these options would listen, or connect to. */
void vhost_socket_path(const struct vhost_controller_options *options, char *path, size_t size);
/* Fills in and returns the error for a name that is taken. */
int vhost_controller_refuse_name(const char *name, struct error *error);
/* Finds a controller by name or socket path. With none, it fills `error` and returns NULL. */
struct vhost_controller *vhost_controller_find(const char *name, struct error *error);
/*
 * Deletes a controller. It refuses while a VM is connected or has yet to reconnect, and waits at
 * most a second for one that has just gone. With `force` it disconnects them, and refuses only if
 * their I/O does not end.
 */
int vhost_controller_delete(struct vhost_controller *controller, bool force, struct error *error);
/* Changes the settings that `options` gives. They apply to later connections only. */
int vhost_controller_set_access(struct vhost_controller *controller, struct access_options options,
                                struct error *error);
/*
 * Offers migration on a controller that has none of its own, or withdraws that offer. If this
 * changes anything it hangs up on the front ends, which are to connect again. It is not saved.
 */
int vhost_controller_offer_migration(struct vhost_controller *controller, bool offered,
                                     struct error *error);
int vhost_controller_set_coalescing(struct vhost_controller *controller, struct coalescing settings,
                                    struct error *error);
void vhost_controller_cpus(const struct vhost_controller *controller, cpu_set_t *cpus);

/*
 * A device calls this to check the options and fill in the common fields. It acquires nothing that
 * would have to be freed. The device itself adds FEATURE_LOG_ALL where migration is safe.
 */
int vhost_controller_init(struct vhost_controller *controller,
                          const struct vhost_controller_options *options, struct error *error);
/* Opens the socket, and lists the controller. */
int vhost_controller_publish(struct vhost_controller *controller, struct error *error);
/* Opens the socket of a controller that was published as `delayed`, if it still is. */
int vhost_controller_listen(struct vhost_controller *controller, struct error *error);
/* Between these, the controller is locked and no queue runs, so what requests read may change. */
void vhost_controller_pause(struct vhost_controller *controller);
void vhost_controller_resume(struct vhost_controller *controller);
/* Has the reactors look at one queue of each session again. See queue_handler.wanted. */
void vhost_controller_poke(struct vhost_controller *controller, unsigned index);
/* Tells the guests that the configuration space has changed. */
void vhost_controller_announce_config(struct vhost_controller *controller);
