#include "target/spdk/adapter.h"

#include <math.h>
#include <string.h>

#include "base/log.h"
#include "target/rpc/method.h"

/* Above this, a real may not be the number that was written. */
#define EXACT_REAL_MAX 9007199254740991.0

struct spdk_settings spdk_settings;

/* What SPDK's files and scripts use to tune parts that Ringway does not have. */
static struct rpc_method without_effect[] = {
    {"accel_assign_opc"},
    {"accel_set_driver"},
    {"accel_set_options"},
    {"ae4dma_scan_accel_module"},
    {"bdev_iscsi_set_options"},
    {"bdev_nvme_set_hotplug"},
    {"dsa_scan_accel_module"},
    {"framework_disable_cpumask_locks"},
    {"framework_enable_cpumask_locks"},
    {"framework_set_scheduler"},
    {"fsdev_set_opts"},
    {"iaa_scan_accel_module"},
    {"ioat_scan_accel_module"},
    {"iobuf_set_options"},
    {"iscsi_set_options"},
    {"keyring_linux_set_options"},
    {"nvmf_set_config"},
    {"nvmf_set_crdt"},
    {"nvmf_set_max_subsystems"},
    {"scheduler_set_options"},
    {"sock_impl_set_options"},
    {"sock_set_default_impl"},
    {"trace_disable_tpoint_group"},
    {"trace_enable_tpoint_group"},
};

__attribute__((constructor)) static void register_without_effect(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(without_effect); i++)
        rpc_register(&without_effect[i]);
}

/* Returns the integer that a real such as 65536.0 or 1e3 stands for, or NULL. */
static json_t *as_integer(const json_t *value)
{
    double real = json_real_value(value);

    return json_is_real(value) && real == trunc(real) && fabs(real) <= EXACT_REAL_MAX
               ? json_integer((json_int_t)real)
               : NULL;
}

/* JSON has one kind of number, and SPDK takes each whole one, however it is written. */
static void make_integers(json_t *container)
{
    json_t *value, *integer;
    const char *key;
    size_t index;

    json_array_foreach (container, index, value)
        if ((integer = as_integer(value)))
            json_array_set_new(container, index, integer);
        else
            make_integers(value);
    json_object_foreach (container, key, value)
        if ((integer = as_integer(value)))
            json_object_iter_set_new(container, json_object_key_to_iter(key), integer);
        else
            make_integers(value);
}

/* A single call that asks for one of these is refused. A host must not fail to start for that. */
static void drop_hints(const char *method, json_t *params)
{
    static const struct {
        const char *method, *key;
    } hints[] = {
        {"bdev_aio_create", "nowait"},
        {"bdev_enable_histogram", "granularity"},
        {"bdev_enable_histogram", "max_nsec"},
        {"bdev_enable_histogram", "min_nsec"},
        {"bdev_enable_histogram", "opc"},
        {"bdev_malloc_create", "optimal_io_boundary"},
        {"bdev_null_create", "optimal_write_size"},
        {"bdev_null_create", "preferred_unmap_alignment"},
        {"bdev_null_create", "preferred_unmap_granularity"},
        {"bdev_null_create", "preferred_write_alignment"},
        {"bdev_null_create", "preferred_write_granularity"},
        {"bdev_nvme_attach_controller", "allow_unrecognized_csi"},
    };

    for (size_t i = 0; i < ARRAY_SIZE(hints); i++) {
        const json_t *value = json_object_get(params, hints[i].key);

        if (strcmp(method, hints[i].method) != 0)
            continue;
        if (json_is_true(value) || json_integer_value(value) || json_string_length(value))
            log_input("%s: '%s' has no effect in Ringway", method, hints[i].key);
        json_object_del(params, hints[i].key);
    }
}

void spdk_adapt_call(const char *method, json_t *params, bool *from_spdk)
{
    *from_spdk |= !strcmp(method, "accel_set_options") || !strcmp(method, "iobuf_set_options");
    make_integers(params);
    if (!*from_spdk)
        return;
    drop_hints(method, params);
    /* SPDK has served the file as it is, even if its guest has made it begin like an image. */
    if (!strcmp(method, "bdev_aio_create") || !strcmp(method, "bdev_uring_create"))
        json_object_update_missing_new(params, json_pack("{sb}", "raw", true));
    if (!strcmp(method, "vhost_scsi_controller_add_target") &&
        spdk_settings.identity != IDENTITY_RINGWAY)
        json_object_update_missing_new(params, json_pack("{ss}", "identity", "spdk"));
}

bool spdk_allows_method(const char *method)
{
    const char *list = spdk_settings.allowed_methods;

    for (size_t length; list && *(list += strspn(list, ", ")); list += length)
        if ((length = strcspn(list, ", ")) == strlen(method) && memcmp(list, method, length) == 0)
            return true;
    return !list;
}

int spdk_check_allowed(const char *method, struct error *error)
{
    if (spdk_allows_method(method))
        return 0;
    return fail(error, RPC_METHOD_NOT_FOUND, "the daemon's --rpcs-allowed does not list '%.100s'",
                method);
}

bool spdk_forgives(const struct error *failure)
{
    if (spdk_settings.ignores_config_errors)
        log_error("%s; going on, because of --json-ignore-init-errors", failure->text);
    return spdk_settings.ignores_config_errors;
}
