#include "target/objects/kind.h"

#include <string.h>

#define NO_RATES                                                                                   \
    "\"rw_ios_per_sec\":0,\"r_ios_per_sec\":0,\"w_ios_per_sec\":0,\"rw_mbytes_per_sec\":0,"        \
    "\"r_mbytes_per_sec\":0,\"w_mbytes_per_sec\":0,\"burst_ios\":0,\"burst_mbytes\":0"

const char *const subject_names[] = {"daemon", "cluster", "group", "drive", "bdev", "controller"};

/* Back ends and layers add their own: BDEV_RECORD() in target/methods/kinds.h. */
static struct record_kind fixed_kinds[] = {
    {"bdev_options", ROLE_SETTING, SUBJECT_DAEMON, NULL, "bdev_set_options",
     .defaults = "{\"bdev_auto_examine\":true}"},
    {"nvme_options", ROLE_SETTING, SUBJECT_DAEMON, NULL, "bdev_nvme_set_options",
     .defaults =
         "{\"action_on_timeout\":\"none\",\"bdev_retry_count\":3,\"keep_alive_timeout_ms\":0,"
         "\"ctrlr_loss_timeout_sec\":0,\"reconnect_delay_sec\":0,\"fast_io_fail_timeout_sec\":0}"},
    {"balancer", ROLE_SETTING, SUBJECT_DAEMON, NULL, "vhost_set_balancer",
     .defaults = "{\"period_ms\":1000}"},
    {"raid_options", ROLE_SETTING, SUBJECT_DAEMON, NULL, "bdev_raid_set_options",
     .defaults = "{\"process_max_bandwidth_mb_sec\":0}"},
    {"cluster", ROLE_SETTING, SUBJECT_CLUSTER, "name", "bdev_rbd_register_cluster",
     "bdev_rbd_unregister_cluster"},
    {"group", ROLE_SETTING, SUBJECT_GROUP, "name", "bdev_set_qos_group", "bdev_delete_qos_group",
     .defaults = "{" NO_RATES "}"},
    {"nvme", ROLE_PROVIDER, SUBJECT_DRIVE, "name", "bdev_nvme_attach_controller",
     "bdev_nvme_detach_controller"},
    {"split", ROLE_SPLIT, SUBJECT_BDEV, "base_bdev", "bdev_split_create", "bdev_split_delete",
     "base_bdev"},
    {"store", ROLE_STORE, SUBJECT_BDEV, "name", "bdev_examine", NULL, "name", {"uuid"}},
    {"salvage", ROLE_SALVAGE, SUBJECT_BDEV, "name", "bdev_examine", NULL, "name", {"uuid"}},
    {"closed_store", ROLE_CLOSED, SUBJECT_BDEV, "name", NULL, NULL, "name"},
    {"limit", ROLE_LIMIT, SUBJECT_BDEV, "name", "bdev_set_qos_limit", NULL, "name",
     .defaults = "{\"group\":\"\"," NO_RATES "}", .shared_key = "group", .shared = SUBJECT_GROUP},
    {"blk", ROLE_BLK, SUBJECT_CONTROLLER, "ctrlr", "vhost_create_blk_controller",
     "vhost_delete_controller", "dev_name"},
    {"scsi", ROLE_SCSI, SUBJECT_CONTROLLER, "ctrlr", "vhost_create_scsi_controller",
     "vhost_delete_controller"},
    {"lun",
     ROLE_LUN,
     SUBJECT_CONTROLLER,
     "ctrlr",
     "vhost_scsi_controller_add_target",
     "vhost_scsi_controller_remove_target",
     "bdev_name",
     {"scsi_target_num", "lun"}},
    {"scsi_socket", ROLE_SOCKET, SUBJECT_CONTROLLER, "ctrlr", "vhost_start_scsi_controller"},
    {"coalescing", ROLE_COALESCING, SUBJECT_CONTROLLER, "ctrlr", "vhost_controller_set_coalescing",
     .defaults = "{\"delay_base_us\":0,\"iops_threshold\":60000}"},
};

static const struct record_kind *kinds;

void kind_register(struct record_kind *kind)
{
    ASSERT(!kind_named(kind->name));
    kind->next = kinds;
    kinds = kind;
}

/* Backward, so that of two kinds which one method opens, the first in the table is found. */
__attribute__((constructor)) static void register_fixed_kinds(void)
{
    for (size_t i = ARRAY_SIZE(fixed_kinds); i-- > 0;)
        kind_register(&fixed_kinds[i]);
}

const struct record_kind *kind_named(const char *name)
{
    for (const struct record_kind *kind = kinds; kind; kind = kind->next)
        if (strcmp(kind->name, name) == 0)
            return kind;
    return NULL;
}

const struct record_kind *kind_opened_by(const char *method, const json_t *params)
{
    bool salvage = json_is_true(json_object_get(params, "salvage"));

    for (const struct record_kind *kind = kinds; kind; kind = kind->next)
        if (kind->open && strcmp(kind->open, method) == 0 && !(kind->role == ROLE_STORE && salvage))
            return kind;
    return NULL;
}

const struct record_kind *kind_closed_by(const char *method)
{
    for (const struct record_kind *kind = kinds; kind; kind = kind->next)
        if (kind->close && strcmp(kind->close, method) == 0)
            return kind;
    return NULL;
}

const char *kind_subsystem(const struct record_kind *kind)
{
    if (kind->subject != SUBJECT_CONTROLLER)
        return "bdev";
    return kind->role == ROLE_BLK || kind->role == ROLE_COALESCING ? "vhost_blk" : "vhost_scsi";
}

bool kind_takes_bdev(const struct record_kind *kind)
{
    return kind->role == ROLE_SPLIT || kind->role == ROLE_BLK || kind->role == ROLE_LUN ||
           (kind->role == ROLE_PROVIDER && kind->bdev_key);
}
