/* Methods about what guests have read and written, for billing. */
#include "target/rpc/method.h"
#include "target/usage/usage.h"

/** @section Usage (billing.md) */

/**
 * List the accounts of all disks, and of those that have gone lately, as they were last saved.
 *
 * @returns list[Account]: a [list](billing.md#accounts)
 */
RPC_METHOD(vhost_get_usage)
{
    return rpc_parse(params, error) ? usage_describe() : NULL;
}

/** Save the accounts now, so that `vhost_get_usage` has all traffic up to this call. */
RPC_METHOD_THAT(RPC_USES, vhost_save_usage)
{
    return rpc_parse(params, error) ? rpc_true_unless(usage_save(error)) : NULL;
}

/**
 * Drop closed accounts, once they are billed. An id that is not there is no error.
 *
 * @param ids (list of strings): From `vhost_get_usage`
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, vhost_forget_usage)
{
    json_t *ids, *id;
    size_t index;

    if (!rpc_parse(params, error, REQUIRED("ids", &ids)))
        return NULL;

    json_t *set = json_object();
    bool is_valid = json_is_array(ids);
    json_array_foreach (ids, index, id)
        is_valid &= json_object_set(set, json_string_value(id), json_true()) == 0;

    int rc = is_valid ? usage_forget(set, error)
                      : fail(error, -EINVAL, "'ids' must be a list of strings");
    json_decref(set);
    return rpc_true_unless(rc ?: usage_save(error));
}
