/* Bdevs over NVMe namespaces, by either driver. These need the control lock. */
#pragma once

#include "bdev/backends/file.h"
#include "bdev/backends/nvme/identity.h"
#include "nvme/tcp/controller.h"

#define NVME_RETRIES_DEFAULT 3

/* How often a command that fails or times out is sent again. Any thread may store it. */
extern uint32_t bdev_nvme_retries;

/* The user-space driver. All zeros are the defaults. */
struct nvme_drive_options {
    unsigned quirks;
    bool pin_guest_memory; /* the operator promises that the VMs which use it keep their pages */
};

/* What a later process must know of a drive. It changes only under the control lock. */
struct nvme_drive_record {
    struct drive_identity identity; /* with no serial number, any drive will do */
    bool has_double;                /* another drive has passed for it, so only its address tells */
    bool has_cache;                 /* which guests that may still be running have written to */
    struct nvme_cache_history cache;
};

/* A drive has a bdev NAMEnID for each namespace that can be served. */
struct nvme_drive {
    char name[NAME_BYTES];
    const char *title; /* for messages: its PCI address, or its NQN */
    const struct nvme_transport *transport;
    const struct nvme_identity *identity;
    const struct nvme_namespaces *namespaces;
    struct nvme_drive_record record;
    void (*appeared)(struct bdev *bdev);
    const struct nvme_namespace *newest_seen;
    TAILQ_ENTRY(nvme_drive) link;

    /* On PCIe. Otherwise these are all zeros. */
    struct nvme_controller *controller;
    struct nvme_channel *channels;         /* one for each reactor */
    char given_address[PCI_ADDRESS_BYTES]; /* it may have been found at another */
    struct nvme_drive_options options;

    /* Likewise on TCP. */
    struct nvme_tcp_controller *tcp;
    struct nvme_tcp_channel *tcp_channels;
};

extern TAILQ_HEAD(nvme_drive_list, nvme_drive) nvme_drives;
extern const struct bdev_ops bdev_nvme_ops, bdev_nvme_tcp_ops;

/*
 * Hooks for the code that keeps records of drives. Both are optional, and are called in a task that
 * has claimed the drive.
 */
extern struct nvme_drive_observer {
    /* The drive may have changed by itself, or have been removed. `name` is NULL if it was busy. */
    void (*changed)(const char *name);
    /* This bdev has the name of one that has gone, and is another namespace. */
    void (*replaced)(const struct bdev *bdev);
} nvme_drive_observer;

/* Claims its bdevs and any bus, which nvme_drive_detach() needs. Finding a drive claims only it. */
int nvme_drive_claim_all(const struct nvme_drive *drive, struct error *error);
/* Claims the bus, so that one task at a time opens or closes drives. */
int nvme_claim_bus(struct error *error);

/*
 * Opens a drive. From then on its bdevs follow the namespaces, and a drive that is removed detaches
 * itself. `appeared` is called, with the control lock, for each bdev that comes after this has
 * returned.
 */
int nvme_drive_attach(const char *name, const char *address, void (*appeared)(struct bdev *bdev),
                      struct nvme_drive **attached, struct error *error);

struct nvme_attachment {
    const char *name, *address;
    struct nvme_drive_options options;
    struct nvme_drive_record expected; /* it stays the caller's */
    bool is_repeated;                  /* as in struct drive_search */
    void (*appeared)(struct bdev *bdev);
};

int nvme_drive_attach_with(const struct nvme_attachment *attachment, struct nvme_drive **attached,
                           struct error *error);

struct nvme_tcp_attachment {
    const char *name;
    struct nvme_tcp_settings settings;
    struct nvme_tcp_path paths[NVME_TCP_PATHS_MAX];
    unsigned path_count;
    const struct drive_identity *expected;
    bool (*gives_up)(void); /* may be NULL. It is asked during each wait, without the lock */
    void (*appeared)(struct bdev *bdev);
};

int nvme_tcp_drive_attach(struct nvme_tcp_attachment *attachment, struct nvme_drive **attached,
                          struct error *error);

/* Refuses an address at which a drive is attached. */
int nvme_drive_check_unused(const char *address, struct error *error);
/* Makes the record say what is so now. */
void nvme_drive_update_record(struct nvme_drive *drive);
/* Removes its bdevs, and shuts it down. */
void nvme_drive_detach(struct nvme_drive *drive);
void nvme_drives_detach_all(void);
int nvme_drive_reset(struct nvme_drive *drive, struct error *error);
struct nvme_drive *nvme_drive_find(const char *name, struct error *error);
/* Returns the namespace's bdev, or NULL when it has none. */
struct bdev *nvme_drive_bdev(const struct nvme_drive *drive, const struct nvme_namespace *ns);
/* Returns why the namespace has no bdev, or NULL if it has one. */
const char *nvme_drive_refusal(const struct nvme_drive *drive, const struct nvme_namespace *ns);
/* Returns how many commands have had their data copied. */
uint64_t nvme_drive_copies(const struct nvme_drive *drive);

/* These two take a bdev with bdev_nvme_ops or bdev_nvme_tcp_ops. */
const struct nvme_drive *bdev_nvme_drive(const struct bdev *bdev);
uint32_t bdev_nvme_nsid(const struct bdev *bdev);

/* Passthrough: io_uring commands on /dev/ngXnY. The block size is the namespace's. */
extern const struct bdev_ops bdev_uring_cmd_ops;
int bdev_uring_cmd_create(const struct bdev_file_options *options, struct bdev **created,
                          struct error *error);

/* Whether to use the kernel's poll queues, where it has any. */
enum uring_cmd_polling {
    URING_CMD_POLL_IF_SAFE,
    URING_CMD_POLL,
    URING_CMD_NEVER_POLL,
};

int bdev_uring_cmd_create_with(const struct bdev_file_options *options,
                               enum uring_cmd_polling polling, struct bdev **created,
                               struct error *error);
enum uring_cmd_polling bdev_uring_cmd_polling(const struct bdev *bdev);
/* Takes on the namespace's present size. */
int bdev_uring_cmd_rescan(struct bdev *bdev, struct error *error);
const char *bdev_uring_cmd_path(const struct bdev *bdev);
/* Returns the drive's identity, which is empty when it has none. */
const char *bdev_uring_cmd_identity(const struct bdev *bdev);
bool bdev_uring_cmd_is_polled(const struct bdev *bdev);
