/*
 * What a controller is, and what a kind of device provides. vhost/session/controller.h has the
 * functions that create, find and delete one.
 */
#pragma once

#include "base/labels.h"
#include "base/name.h"
#include "bdev/core/bdev.h"
#include "vhost/ring/placement.h"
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

/*
 * Returns a mask, by index, of the controller's reactors that are nearest to its drives. Any thread
 * may call it.
 */
static inline uint64_t vhost_controller_reactors(const struct vhost_controller *controller)
{
    return placement_near(controller->reactor_mask, load_relaxed(&controller->numa_nodes));
}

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
