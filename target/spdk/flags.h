/*
 * The flags that the daemon has because SPDK's vhost has them. All of this runs before there are
 * threads.
 */
#pragma once

#include "target/flags.h"

#define SPDK_FLAGS_USAGE                                                                           \
    "For hosts that come from SPDK:\n"                                                             \
    "      --disk-identity KIND  what new disks tell guests: ringway, or spdk for SPDK's names\n"  \
    "      --lcores MAP          in place of -m, as 0-1 or 0@2,1@3\n"                              \
    "  -A, --pci-allowed ADDR    open only this PCI drive; may be repeated\n"                      \
    "  -B, --pci-blocked ADDR    never open this PCI drive; may be repeated\n"                     \
    "  -u, --no-pci              open no PCI drive\n"                                              \
    "  -L, --logflag FLAG        log details of bdev, rpc, scsi, vhost or all\n"                   \
    "      --silence-noticelog   log only warnings and errors\n"                                   \
    "      --json-ignore-init-errors\n"                                                            \
    "                            go on after a call of the configuration file has failed\n"        \
    "      --rpcs-allowed LIST   the only methods that clients may call, with commas between\n"    \
    "      --no-rpc-server       make no RPC socket\n"                                             \
    "SPDK's other flags are accepted, and logged as ignored.\n"

enum {
    SPDK_FLAG_IGNORED = 512, /* above the values of target/command_line.c */
    SPDK_FLAG_IDENTITY,
    SPDK_FLAG_LCORES,
    SPDK_FLAG_SILENCE,
    SPDK_FLAG_IGNORE_ERRORS,
    SPDK_FLAG_RPCS_ALLOWED,
    SPDK_FLAG_NO_RPC_SERVER,
};

#define SPDK_SHORT_OPTIONS "A:B:uL:s:gp:i:n:dRe:"
/* clang-format off */
#define SPDK_LONG_OPTIONS                                                                          \
    {"disk-identity", required_argument, NULL, SPDK_FLAG_IDENTITY},                                \
    {"lcores", required_argument, NULL, SPDK_FLAG_LCORES},                                         \
    {"pci-allowed", required_argument, NULL, 'A'},                                                 \
    {"pci-blocked", required_argument, NULL, 'B'},                                                 \
    {"no-pci", no_argument, NULL, 'u'},                                                            \
    {"logflag", required_argument, NULL, 'L'},                                                     \
    {"silence-noticelog", no_argument, NULL, SPDK_FLAG_SILENCE},                                   \
    {"json-ignore-init-errors", no_argument, NULL, SPDK_FLAG_IGNORE_ERRORS},                       \
    {"rpcs-allowed", required_argument, NULL, SPDK_FLAG_RPCS_ALLOWED},                             \
    {"no-rpc-server", no_argument, NULL, SPDK_FLAG_NO_RPC_SERVER},                                 \
    {"base-virtaddr", required_argument, NULL, SPDK_FLAG_IGNORED},                                 \
    {"disable-cpumask-locks", no_argument, NULL, SPDK_FLAG_IGNORED},                               \
    {"enforce-numa", no_argument, NULL, SPDK_FLAG_IGNORED},                                        \
    {"env-context", required_argument, NULL, SPDK_FLAG_IGNORED},                                   \
    {"huge-dir", required_argument, NULL, SPDK_FLAG_IGNORED},                                      \
    {"huge-unlink", no_argument, NULL, SPDK_FLAG_IGNORED},                                         \
    {"iova-mode", required_argument, NULL, SPDK_FLAG_IGNORED},                                     \
    {"limit-coredump", no_argument, NULL, SPDK_FLAG_IGNORED},                                      \
    {"main-core", required_argument, NULL, SPDK_FLAG_IGNORED},                                     \
    {"mem-channels", required_argument, NULL, SPDK_FLAG_IGNORED},                                  \
    {"mem-size", required_argument, NULL, SPDK_FLAG_IGNORED},                                      \
    {"msg-mempool-size", required_argument, NULL, SPDK_FLAG_IGNORED},                              \
    {"no-huge", no_argument, NULL, SPDK_FLAG_IGNORED},                                             \
    {"num-trace-entries", required_argument, NULL, SPDK_FLAG_IGNORED},                             \
    {"shm-id", required_argument, NULL, SPDK_FLAG_IGNORED},                                        \
    {"single-file-segments", no_argument, NULL, SPDK_FLAG_IGNORED},                                \
    {"tpoint-group", required_argument, NULL, SPDK_FLAG_IGNORED},                                  \
    {"vfio-vf-token", required_argument, NULL, SPDK_FLAG_IGNORED}
/* clang-format on */

/* `long_name` is NULL if the short form was given. `value` must outlive the daemon's work. */
int spdk_take_flag(int option, const char *long_name, const char *value, struct flags *flags,
                   struct error *error);
/* After the last flag. Refuses those that contradict each other. */
int spdk_finish_flags(struct flags *flags, struct error *error);
