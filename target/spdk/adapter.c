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

/* Ringway has one histogram, of all requests. A host must not fail to start for want of another. */
static void drop_histogram_options(json_t *params)
{
    static const char *const options[] = {"opc", "granularity", "min_nsec", "max_nsec"};

    for (size_t i = 0; i < ARRAY_SIZE(options); i++)
        if (json_object_del(params, options[i]) == 0)
            log_input("bdev_enable_histogram: '%s' has no effect in Ringway", options[i]);
}

void spdk_adapt_call(const char *method, json_t *params, bool *from_spdk)
{
    *from_spdk |= !strcmp(method, "accel_set_options") || !strcmp(method, "iobuf_set_options");
    make_integers(params);
    if (!*from_spdk)
        return;
    if (strcmp(method, "bdev_enable_histogram") == 0)
        drop_histogram_options(params);
    if (strcmp(method, "vhost_scsi_controller_add_target") == 0 &&
        spdk_settings.identity != IDENTITY_RINGWAY && !json_object_get(params, "identity"))
        json_object_set_new(params, "identity", json_string("spdk"));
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
