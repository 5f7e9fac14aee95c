#include "target/spdk/flags.h"

#include <string.h>
#include <uuid/uuid.h>

#include "base/lcores.h"
#include "base/log.h"
#include "nvme/pcie/fence.h"
#include "target/spdk/adapter.h"
#include "target/spdk/logging.h"

static const char *lcore_map;

static int take_identity(const char *kind, struct error *error)
{
    spdk_settings.identity = strcmp(kind, "spdk") == 0 ? IDENTITY_SPDK : IDENTITY_RINGWAY;
    if (spdk_settings.identity == IDENTITY_RINGWAY && strcmp(kind, "ringway") != 0)
        return fail(error, -EINVAL, "--disk-identity is 'ringway' or 'spdk', not '%.40s'", kind);
    return 0;
}

int spdk_take_flag(int option, const char *long_name, const char *value, struct flags *flags,
                   struct error *error)
{
    switch (option) {
    case SPDK_FLAG_IDENTITY:
        return take_identity(value, error);
    case SPDK_FLAG_LCORES:
        lcore_map = value;
        return 0;
    case 'A':
    case 'B':
        return pci_fence_add(value, option == 'A', error);
    case 'u':
        pci_fence_close();
        return 0;
    case 'L':
        return spdk_log_switch(value, true, error);
    case SPDK_FLAG_SILENCE:
        return spdk_log_set_print_level("WARNING", error);
    case SPDK_FLAG_IGNORE_ERRORS:
        spdk_settings.ignores_config_errors = true;
        return 0;
    case SPDK_FLAG_RPCS_ALLOWED:
        spdk_settings.allowed_methods = value;
        return 0;
    case SPDK_FLAG_NO_RPC_SERVER:
        flags->no_rpc_server = true;
        return 0;
    default:
        if (long_name)
            log_info("--%s is ignored: it is not needed, and has no effect", long_name);
        else
            log_info("-%c is ignored: it is not needed, and has no effect", option);
        return 0;
    }
}

int spdk_finish_flags(struct flags *flags, struct error *error)
{
    if (flags->no_rpc_server && flags->wait_for_rpc)
        return fail(error, -EINVAL, "with --no-rpc-server, --wait-for-rpc would wait for ever");
    /* Locks know a daemon's successor by its RPC socket. With none, no other may pass for this. */
    if (flags->no_rpc_server) {
        static char unique[UUID_STR_LEN];
        uuid_t random;

        uuid_generate_random(random);
        uuid_unparse_lower(random, unique);
        flags->rpc_socket = unique;
    }
    if (lcore_map && flags->has_cpumask)
        return fail(error, -EINVAL, "give -m or --lcores, not both");
    return lcore_map ? lcores_map(lcore_map, &flags->cpus, error) : 0;
}
