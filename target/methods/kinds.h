/*
 * What the RPC layer needs to know about each kind of bdev and controller. A kind's file of methods
 * registers it from a constructor. All of this runs with the control lock.
 */
#pragma once

#include "bdev/core/bdev.h"
#include "target/objects/kind.h"
#include "target/rpc/method.h"
#include "vhost/session/controller.h"

struct bdev_kind {
    const struct bdev_ops *ops;
    /* Optional. Its entry in driver_specific. */
    json_t *(*describe)(const struct bdev *bdev);
    /* Optional. Appends the calls that would create it again. */
    void (*save)(const struct bdev *bdev, json_t *calls);
    /* With `save`: BDEV_RECORD(), unless its calls belong to another kind's record. */
    struct record_kind record;
    struct bdev_kind *next;
};

/*
 * The record of a bdev that bdev_NAME_create makes and bdev_NAME_delete removes, each by its
 * `name`. A layer adds `.bdev_key`, the parameter that names its base. NAME is in the saved state,
 * so it must never change.
 */
#define BDEV_RECORD(name, ...)                                                                     \
    {                                                                                              \
        name, ROLE_PROVIDER, SUBJECT_BDEV, "name", "bdev_" name "_create", "bdev_" name "_delete", \
            __VA_ARGS__                                                                            \
    }

struct controller_kind {
    const struct vhost_device_ops *ops;
    const char *subsystem;
    /* The whole of backend_specific. */
    json_t *(*describe)(const struct vhost_controller *controller);
    /* Appends the calls that would create it again, or none when they would fail. */
    void (*save)(const struct vhost_controller *controller, json_t *calls);
    struct controller_kind *next;
};

void bdev_kind_register(struct bdev_kind *kind);
void controller_kind_register(struct controller_kind *kind);

/* These append a subsystem's part of the configuration. */
void save_bdevs(json_t *calls);
void save_nvme_drives(json_t *calls);
void save_ceph_clusters(json_t *calls);
void save_pending_splits(json_t *calls);
void save_limits(json_t *calls);
void save_balancer(json_t *calls);
void save_controllers(const char *subsystem, json_t *calls);

/*
 * These append the same calls for one subject of target/objects/, or none if there is no such
 * thing.
 */
void save_settings(json_t *calls);
void save_nvme_options(json_t *calls);
void save_ceph_cluster(const char *name, json_t *calls);
void save_group(const char *name, json_t *calls);
void save_nvme_drive(const char *name, json_t *calls);
/* This one includes the bdev's split, its store and its limit. */
void save_bdev_named(const char *name, json_t *calls);
void save_split_of(const char *base_name, json_t *calls);
void save_limit(const struct bdev *bdev, json_t *calls);
void save_controller_named(const char *name, json_t *calls);

/*
 * While this is set, calls are for the saved state, and may hold what is true of this host alone.
 */
extern bool saving_state;
/* While this is set, a call is a saved one. It must not wait for a network: it will be repeated. */
extern __thread bool restoring_state;
/* Gives up what such calls began, if they are no longer missing. */
void drop_forgotten_openings(void);
/* Takes Ceph's keys out of a call's parameters, in place. */
void drop_ceph_secrets(json_t *params);

/* Appends a call, and takes over `params`. */
static inline void save_call(json_t *calls, const char *method, json_t *params)
{
    json_array_append_new(calls, json_pack("{ss so}", "method", method, "params", params));
}

/* Finds a bdev, and refuses one of another kind. */
struct bdev *find_bdev_of_kind(const char *name, const struct bdev_ops *ops, struct error *error);
/* Serves the whole of a bdev_*_delete method. */
json_t *delete_bdev_of_kind(json_t *params, const struct bdev_ops *ops, struct error *error);
/* A method calls this for each bdev that it has created. It returns the bdev's name. */
json_t *announce_bdev(struct bdev *bdev);
void apply_pending_split(struct bdev *bdev);
void forget_pending_split(const char *base_name);
/* Gives a blk controller back the bdev that vanished from under it. */
int reattach_blk(const char *name, const char *bdev_name, struct error *error);

/* NULL `text` gives the null UUID, which means "none" to bdev_register(). */
bool parse_uuid(const char *text, uuid_t uuid, struct error *error);
json_t *uuid_to_json(const uuid_t uuid);
void describe_limits(const struct bdev *bdev, json_t *description);
/* Returns the parameters that every kind of controller is created with. */
json_t *controller_params(const struct vhost_controller *controller);

/* For rpc_parse(): a struct access_options, and a whole struct vhost_controller_options. */
#define ACCESS_PARAMS(access)                                                                      \
    OPTIONAL("owner", &(access).owner), OPTIONAL("group", &(access).group),                        \
        OPTIONAL("mode", &(access).mode)
#define CONTROLLER_PARAMS(options)                                                                 \
    REQUIRED("ctrlr", &(options).name), OPTIONAL("cpumask", &(options).cpumask),                   \
        OPTIONAL("packed_ring", &(options).packed_ring),                                           \
        OPTIONAL("migratable", &(options).migratable),                                             \
        OPTIONAL("without_iommu", &(options).without_iommu),                                       \
        OPTIONAL("shared", &(options).shared), OPTIONAL("connect_to", &(options).connect_to),      \
        OPTIONAL("socket", &(options).socket), ACCESS_PARAMS((options).access)
