/* Checks a method's parameters against its table. */
#include <stdio.h>
#include <string.h>

#include "target/rpc/method.h"

static int set_integer(const struct rpc_param *param, json_t *value, struct error *error)
{
    json_int_t min = param->type == RPC_I32 ? INT32_MIN : 0;
    json_int_t max = param->type == RPC_I32   ? INT32_MAX
                     : param->type == RPC_U32 ? UINT32_MAX
                                              : INT64_MAX;
    json_int_t number = json_integer_value(value);

    if (!json_is_integer(value) || number < min || number > max)
        return fail(error, -EINVAL, "'%s' must be an integer from %lld to %lld", param->name, min,
                    max);
    if (param->type == RPC_U64)
        *(uint64_t *)param->value = number;
    else
        *(uint32_t *)param->value = number;
    return 0;
}

static bool is_off(json_t *value)
{
    return json_is_false(value) || (json_is_integer(value) && json_integer_value(value) == 0) ||
           (json_is_string(value) && json_string_length(value) == 0);
}

static int set_value(const struct rpc_param *param, json_t *value, struct error *error)
{
    switch (param->type) {
    case RPC_STRING:
        if (!json_is_string(value))
            return fail(error, -EINVAL, "'%s' must be a string", param->name);
        *(const char **)param->value = json_string_value(value);
        return 0;
    case RPC_BOOL:
        if (!json_is_boolean(value))
            return fail(error, -EINVAL, "'%s' must be true or false", param->name);
        *(bool *)param->value = json_is_true(value);
        return 0;
    case RPC_JSON:
        *(json_t **)param->value = value;
        return 0;
    case RPC_OFF:
        if (!is_off(value))
            return fail(error, -EINVAL, "Ringway does not support '%s'; leave it out", param->name);
        return 0;
    case RPC_IGNORED:
        return 0;
    default:
        return set_integer(param, value, error);
    }
}

static void refuse_unknown(const char *name, const struct rpc_param *table, struct error *error)
{
    char known[320] = "";
    size_t length = 0;

    for (; table->name && length < sizeof(known); table++)
        if (table->value)
            length += snprintf(known + length, sizeof(known) - length, "%s%s", length ? ", " : "",
                               table->name);
    error_format(error, -EINVAL, "'%.100s' is not known here; expected: %s", name,
                 length ? known : "no parameters");
}

static bool covers(const struct rpc_param *param, const char *name)
{
    return strcmp(param->name, name) == 0 || strcmp(param->name, "*") == 0;
}

bool rpc_parse_table(json_t *params, const struct rpc_param *table, struct error *error)
{
    const struct rpc_param *param;
    const char *name;
    json_t *value;

    json_object_foreach (params, name, value) {
        for (param = table; param->name && !covers(param, name); param++)
            ;
        if (!param->name) {
            refuse_unknown(name, table, error);
            return false;
        }
    }
    for (param = table; param->name; param++) {
        value = json_object_get(params, param->name);
        if (value && !json_is_null(value)) {
            if (set_value(param, value, error) < 0)
                return false;
        } else if (param->required) {
            error_format(error, -EINVAL, "'%s' is missing", param->name);
            return false;
        }
    }
    return true;
}
