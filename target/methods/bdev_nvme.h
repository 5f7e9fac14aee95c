/*
 * What the files of methods for the user-space NVMe driver share. All of this runs with the control
 * lock.
 */
#pragma once

#include "bdev/backends/nvme.h"
#include "target/rpc/method.h"

/* Turns a list of names, which may be NULL, into a mask of quirks. */
bool parse_quirks(json_t *names, unsigned *quirks, struct error *error);
json_t *quirks_to_json(unsigned quirks);

/*
 * Fills in a record from `serial` and `saved`, each of which may be NULL. The caller clears the
 * record's identity, also after a failure.
 */
bool parse_drive_record(const char *serial, json_t *saved, struct nvme_drive_record *record,
                        struct error *error);
/* Returns the parameters of bdev_nvme_attach_controller. */
json_t *drive_params(const struct nvme_drive *drive);

void announce_namespace(struct bdev *bdev);
/* Appends the names of the drive's bdevs. With `are_new` it announces them too. */
void append_bdev_names(const struct nvme_drive *drive, bool are_new, json_t *names);

/* The rest is for NVMe/TCP. These two hold parameters as they were given. */

struct tcp_timeouts {
    int32_t loss_s;
    uint32_t delay_s, fail_s;
};

struct tcp_params {
    const char *traddr, *adrfam, *trsvcid, *hostaddr, *hostsvcid;
    const char *subnqn, *hostnqn, *multipath;
    bool hdgst, ddgst;
    struct tcp_timeouts timeouts;
    json_t *other_paths;
};

/* For rpc_parse(). */
#define TCP_PATH_PARAMS(tcp)                                                                       \
    OPTIONAL("trsvcid", &(tcp).trsvcid), OPTIONAL("adrfam", &(tcp).adrfam),                        \
        OPTIONAL("hostaddr", &(tcp).hostaddr)
#define TCP_TIMEOUT_PARAMS(timeouts)                                                               \
    OPTIONAL("ctrlr_loss_timeout_sec", &(timeouts).loss_s),                                        \
        OPTIONAL("reconnect_delay_sec", &(timeouts).delay_s),                                      \
        OPTIONAL("fast_io_fail_timeout_sec", &(timeouts).fail_s)

/* For controllers that are yet to be attached. */
extern struct tcp_defaults {
    uint32_t keep_alive_ms;
    struct tcp_timeouts timeouts;
} tcp_defaults;

/* Fills in all settings but the subsystem. */
int parse_tcp_settings(const struct tcp_params *params, struct nvme_tcp_settings *settings,
                       struct error *error);
int parse_tcp_path(const struct tcp_params *params, const char *default_port,
                   struct nvme_tcp_path *path, struct error *error);
/* Returns whether the daemon is stopping. It suits a struct nvme_tcp_waiter. */
bool tcp_gives_up(void *unused);

/* Attaches a drive, or adds a path to the one that has the name. */
int attach_tcp(const char *name, const struct tcp_params *params,
               const struct drive_identity *expected, struct nvme_drive **attached,
               struct error *error);
/*
 * Returns the index of the path that the parameters mean. `*path_count` is 1 if that is the whole
 * drive.
 */
int find_tcp_path(const struct nvme_drive *drive, const struct tcp_params *params,
                  unsigned *path_count, struct error *error);

/* These two are SPDK's `trid`. */
json_t *describe_tcp_path(const struct nvme_tcp_path *path, const char *nqn);
json_t *describe_tcp_address(const struct nvme_drive *drive);
/* The transport's share of bdev_nvme_get_controllers, and of drive_params(). */
json_t *describe_tcp_drive(const struct nvme_drive *drive);
json_t *tcp_drive_params(const struct nvme_drive *drive);
