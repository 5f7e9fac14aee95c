/*
 * A controller: a socket that VMs connect to, and what is common to every kind of device behind
 * it. These functions need the control lock (base/control.h).
 */
#pragma once

#include "base/labels.h"
#include "base/name.h"
#include "bdev/core/bdev.h"
#include "vhost/ring/queue.h"
#include "vhost/session/access.h"
#include "vhost/session/meter.h"

/* More than one is for a migration within the host. */
#define CONTROLLER_SESSIONS_MAX 16

struct vhost_device_ops {
    const char *kind; /* "blk" */
    /* With the controller's lock, as a queue starts. */
    const struct queue_handler *(*handler)(struct vhost_controller *controller, unsigned index);
    /* Optional. With the controller's lock. Fills in a configuration space of zeros. */
    void (*read_config)(struct vhost_controller *controller, uint8_t config[VHOST_CONFIG_BYTES]);
    /* Frees the controller, which has no socket and no sessions. */
    void (*destroy)(struct vhost_controller *controller);
    /* Optional. Refuses a deletion that would have to wait for storage that does not answer. */
    int (*check_delete)(struct vhost_controller *controller, struct error *error);
};

struct vhost_controller_options {
    const char *name;
    const char *cpumask;    /* NULL: every reactor */
    const char *socket;     /* NULL: the name, in the folder of sockets */
    const char *connect_to; /* NULL, or a socket on which the front end listens */
    struct access_options access;
    struct labels labels;
    bool packed_ring;
    bool without_iommu; /* for a front end that takes the feature and cannot translate */
    bool shared;        /* several VMs may write at once */
    bool migratable; /* the operator says that another host, or this one, can go on with the disk */
};

struct vhost_controller {
    struct meter *meters; /* one for each reactor, from its publication on */

    /* Fixed. The device sets these three; ring features are added to its own. */
    const struct vhost_device_ops *ops;
    uint64_t features;
    /* Not offered, but accepted from a guest that negotiated them before a restart. */
    uint64_t tolerated_features;

    uint64_t numa_nodes; /* where its drives are, as in struct bdev. The device may change it */

    /* For vhost/session/holder.h. The device sets these before it publishes. */
    bool is_exclusive; /* it can be written, and by one VM only */
    uuid_t disk;       /* of a bdev that is the whole device, or zeros */

    bool offers_for_now; /* it has FEATURE_LOG_ALL only while its volumes are being migrated */

    bool delayed; /* it has no socket yet. The device may set it before it publishes */

    char name[NAME_BYTES];
    char path[SOCKET_PATH_BYTES];
    bool is_client;                         /* the front end listens at `path` */
    bool has_chosen_path;                   /* `path` is the option `socket` */
    bool shared, migratable, without_iommu; /* the options */
    struct bdev_vms vms;                    /* for the users of its bdevs */
    void *endpoint;                         /* the transport's */
    uint64_t reactor_mask;                  /* by index */
    bool has_cpumask;
    struct coalescing coalescing;
    struct labels labels;
    void *account;           /* the observer's */
    uint64_t config_version; /* grows with each change to the configuration space */
    TAILQ_ENTRY(vhost_controller) link;

    /* Guards the sessions and all that they hold. Reactors never take it. */
    pthread_mutex_t lock;
    TAILQ_HEAD(, vhost_session) sessions;
    struct queue_hold hold;

    /* Changed in vhost/session/admission.c, under its lock. The last two may be read with none. */
    TAILQ_HEAD(, vhost_session) admitted; /* the oldest first */
    struct access access;
    unsigned session_count;
    bool closing;
};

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
/*
 * Returns a mask, by index, of the controller's reactors that are nearest to its drives. Any thread
 * may call it.
 */
uint64_t vhost_controller_reactors(const struct vhost_controller *controller);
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

/*
 * Makes queues that start from now on wait for `hold` too. It needs the controller's lock, and not
 * the control lock.
 */
static inline void vhost_controller_hold(struct vhost_controller *controller,
                                         struct queue_hold hold)
{
    if (hold.qos_changes > controller->hold.qos_changes ||
        (hold.qos_changes == controller->hold.qos_changes && hold.until > controller->hold.until))
        controller->hold = hold;
}
