#include "tests/fuzz/support/methods.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/control.h"
#include "bdev/backends/file.h"
#include "bdev/backends/file/backing.h"
#include "bdev/layers/raid.h"
#include "bdev/layers/split.h"
#include "bdev/lvol.h"
#include "target/methods/bdev_nvme.h"
#include "target/methods/examine.h"
#include "target/methods/kinds.h"
#include "target/objects/save.h"
#include "target/rpc/wait.h"
#include "tests/fuzz/support/fuzz.h"
#include "vhost/session/balancer.h"

#define DISK_BYTES (4 * MIB)

typeof(rpc_call) __real_rpc_call, __wrap_rpc_call;
typeof(bdev_aio_create) __real_bdev_aio_create, __wrap_bdev_aio_create, __real_bdev_uring_create,
    __wrap_bdev_uring_create;
typeof(kill) __wrap_kill;

/* Add a method once it is known to reach files only as uring or aio bdevs, and no hardware. */
static const char allowed[] =
    " rpc_get_methods spdk_get_version spdk_kill_instance framework_start_init framework_wait_init"
    " framework_get_subsystems framework_get_config framework_get_reactors bdev_get_bdevs"
    " bdev_wait_for_examine bdev_null_create bdev_null_resize bdev_null_delete bdev_malloc_create"
    " bdev_malloc_delete bdev_uring_create bdev_uring_rescan bdev_uring_delete bdev_aio_create"
    " bdev_aio_rescan bdev_aio_delete bdev_split_create bdev_split_delete bdev_get_iostat"
    " bdev_reset_iostat bdev_enable_histogram bdev_get_histogram bdev_set_qos_limit"
    " bdev_set_qos_group bdev_delete_qos_group bdev_get_qos_groups vhost_create_blk_controller"
    " vhost_get_controllers vhost_delete_controller vhost_controller_set_coalescing"
    " vhost_controller_set_labels"
    " vhost_get_queues vhost_move_queue vhost_set_balancer vhost_get_balancer"
    " vhost_create_scsi_controller vhost_start_scsi_controller vhost_scsi_controller_add_target"
    " vhost_scsi_controller_remove_target"
    " state_get_missing state_get_records state_get_status state_get_calls state_forget"
    " events_get notify_get_types notify_get_notifications bdev_lvol_get_unopened"
    " bdev_set_options bdev_examine bdev_lvol_create_lvstore bdev_lvol_delete_lvstore"
    " bdev_lvol_grow_lvstore bdev_lvol_rename_lvstore bdev_lvol_get_lvstores"
    " bdev_lvol_close_lvstore bdev_lvol_check_lvstore bdev_lvol_create bdev_lvol_snapshot"
    " bdev_lvol_clone bdev_lvol_resize bdev_lvol_rename bdev_lvol_delete bdev_lvol_set_read_only"
    " bdev_lvol_inflate bdev_lvol_decouple_parent bdev_lvol_get_lvols bdev_lvol_start_import"
    " bdev_lvol_set_labels bdev_lvol_set_quota bdev_lvol_get_quotas bdev_lvol_set_max_overcommit"
    " bdev_lvol_rollback bdev_lvol_snapshot_group bdev_lvol_set_on_full"
    " bdev_lvol_clone_bdev bdev_lvol_set_parent bdev_lvol_set_parent_bdev"
    " bdev_lvol_finish_import bdev_lvol_read bdev_lvol_write bdev_lvol_get_extents"
    " log_set_flag log_clear_flag log_get_flags log_get_level log_get_print_level thread_get_stats"
    " bdev_raid_set_options bdev_nvme_set_options ";

int __wrap_kill(pid_t pid, int number)
{
    CHECK(pid == getpid());
    return 0;
}

/* Every path leads into our folder, which has one disk. No other way to name a device is kept. */
static int create_confined(typeof(bdev_aio_create) *create, const struct bdev_file_options *given,
                           struct bdev **created, struct error *error)
{
    bool exists = strstr(given->path, "disk.img");

    if (exists && access(fuzz_path("disk.img"), F_OK) < 0)
        CHECK(truncate(fuzz_write_file("disk.img", "", 0), DISK_BYTES) == 0);
    return create(&(struct bdev_file_options){.name = given->name,
                                              .uuid = given->uuid,
                                              .path = fuzz_path(exists ? "disk.img" : "missing"),
                                              .block_size = given->block_size,
                                              .read_only = given->read_only},
                  created, error);
}

int __wrap_bdev_aio_create(const struct bdev_file_options *options, struct bdev **created,
                           struct error *error)
{
    return create_confined(__real_bdev_aio_create, options, created, error);
}

int __wrap_bdev_uring_create(const struct bdev_file_options *options, struct bdev **created,
                             struct error *error)
{
    return create_confined(__real_bdev_uring_create, options, created, error);
}

static bool is_allowed(const char *name)
{
    char word[128];

    for (const struct rpc_method *method = rpc_methods; method; method = method->next)
        if (method->handler && strcmp(method->name, name) == 0) {
            snprintf(word, sizeof(word), " %s ", name);
            return strstr(allowed, word);
        }
    return true;
}

static double number(json_t *params, const char *key)
{
    return json_number_value(json_object_get(params, key));
}

/* Sizes beyond the daemon's own limits pass, so that its refusals are tested. */
static bool is_costly(const char *name, json_t *params)
{
    double bytes = number(params, "num_blocks") * number(params, "block_size");
    double parts = number(params, "split_count");
    struct bdev *bdev;

    /* A store takes memory and time by the size of its base. */
    if (strstr(name, "create_lvstore") || strstr(name, "grow_lvstore"))
        bdev_foreach (bdev)
            if (bdev->size > 4 * DISK_BYTES)
                return true;

    return (strcmp(name, "bdev_malloc_create") == 0 && bytes > DISK_BYTES &&
            bytes <= 2.0 * BDEV_SIZE_MAX) ||
           (parts > 8 && parts <= BDEV_SPLIT_PARTS_MAX);
}

static json_t *must_call(const char *name, json_t *params)
{
    struct error error;
    json_t *result = __real_rpc_call(name, params, &error);

    if (!result)
        check_failed(error.text, name, 0);
    json_decref(params);
    return result;
}

/* The calls of all subsystems, in one list. */
static json_t *save(void)
{
    json_t *subsystems = must_call("framework_get_subsystems", NULL), *subsystem;
    json_t *all = json_array();
    size_t index;

    json_array_foreach (subsystems, index, subsystem) {
        json_t *calls =
            must_call("framework_get_config",
                      json_pack("{sO}", "name", json_object_get(subsystem, "subsystem")));

        json_array_extend(all, calls);
        json_decref(calls);
    }
    json_decref(subsystems);
    return all;
}

static void check_state_is(json_t *expected)
{
    json_t *actual = save();

    CHECK(json_equal(actual, expected));
    json_decref(actual);
}

json_t *__wrap_rpc_call(const char *name, json_t *params, struct error *error)
{
    if (!is_allowed(name) || is_costly(name, params))
        return rpc_true_unless(fail(error, -EPERM, "the fuzzer does not make this call"));
    rpc_end_waits();
    backing_lock_timeout_ns = 0;

    json_t *before = save(), *result = __real_rpc_call(name, params, error);
    if (!result) {
        CHECK(error->code < 0 && error->text[0]);
        check_state_is(before);
    }
    json_decref(before);
    return result;
}

static void clear(void)
{
    json_t *pending = json_array(), *call;
    size_t index;

    fuzz_clear();
    save_pending_splits(pending);
    json_array_foreach (pending, index, call) {
        json_t *base = json_object_get(json_object_get(call, "params"), "base_bdev");

        json_decref(must_call("bdev_split_delete", json_pack("{sO}", "base_bdev", base)));
    }
    json_decref(pending);
    json_decref(must_call("bdev_set_options", json_pack("{sb}", "bdev_auto_examine", 1)));
    raid_rebuild_rate = 0;
    balancer_set_period(BALANCER_PERIOD_DEFAULT_MS);
    tcp_defaults = (struct tcp_defaults){NVME_TCP_KEEP_ALIVE_MS_DEFAULT};
    json_decref(must_call("bdev_nvme_set_options", json_pack("{ss si}", "action_on_timeout", "none",
                                                             "bdev_retry_count", 3)));
}

/* A restore keeps a split that no longer fits its base. The same call from a file is clamped. */
static bool has_unfit_split(void)
{
    json_t *pending = json_array(), *call;
    size_t index;
    bool found = false;

    save_pending_splits(pending);
    json_array_foreach (pending, index, call)
        found |= bdev_find(spec_text(json_object_get(call, "params"), "base_bdev"), NULL) != NULL;
    json_decref(pending);
    return found;
}

void methods_finish(void)
{
    json_t *call;
    size_t index;

    control_lock();
    /*
     * A store in memory is lost with its base, and so is all that was built on its volumes. And no
     * call says that a store is closed, so a configuration opens it.
     */
    if (!TAILQ_EMPTY(&lvol_stores) || unopened_store_name() || has_unfit_split())
        clear();
    json_t *saved = save();
    clear();
    json_array_foreach (saved, index, call)
        json_decref(must_call(json_string_value(json_object_get(call, "method")),
                              json_incref(json_object_get(call, "params"))));
    check_state_is(saved);
    json_decref(saved);
    clear();
    state_close();
    control_unlock();
    unlink(fuzz_path("disk.img"));
}
