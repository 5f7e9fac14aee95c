/* What the daemon's command line has asked for. */
#pragma once

#include <sched.h>
#include <sys/types.h>

#include "base/error.h"

struct flags {
    const char *socket_dir, *rpc_socket;
    const char *config_path, *pid_path, *state_dir, *transport; /* may be NULL */
    cpu_set_t cpus;
    gid_t socket_group, rpc_group, monitor_group;
    const char *monitor_socket; /* may be NULL */
    unsigned call_timeout_s;    /* 0 for the default */
    bool has_cpumask, always_poll, wait_for_rpc, no_rpc_server;
};
