#include "target/command_line.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/cpumask.h"
#include "base/socket.h"
#include "target/spdk/flags.h"

#define DEFAULT_RPC_SOCKET "/var/tmp/spdk.sock"

static const char usage[] =
    "Usage: ringwayd [OPTION]...\n"
    "Serves disks to QEMU guests over vhost-user.\n"
    "\n"
    "  -S, --socket-dir DIR      where the disks' sockets go (default: the current folder)\n"
    "  -r, --rpc-socket PATH     the JSON-RPC socket (default: " DEFAULT_RPC_SOCKET ")\n"
    "  -m, --cpumask MASK        CPUs to run a reactor on, as 0x3, [0,1] or [2-5]\n"
    "                            (default: the first that the process may use)\n"
    "  -c, --config, --json FILE\n"
    "                            calls to make at the start, in SPDK's format\n"
    "  -f, --pidfile FILE        write the process id here, once the daemon is ready\n"
    "      --state-dir DIR       remember disks, limits and SCSI reservations here\n"
    "      --socket-group GROUP  let this group use the disks' sockets\n"
    "      --rpc-group GROUP     let this group use the RPC socket\n"
    "      --monitor-socket PATH a second RPC socket, which only answers questions\n"
    "      --monitor-group GROUP let this group use that socket\n"
    "      --transport NAME      who speaks vhost-user: own (the default), or dpdk\n"
    "      --always-poll         never let an idle reactor sleep\n"
    "      --interrupt-mode      let idle reactors sleep (the default)\n"
    "      --call-timeout SECS   how long a call, or a stop, waits for storage (default: 20)\n"
    "      --wait-for-rpc        hold the configuration file back until framework_start_init\n"
    "  -v, --version             print the version\n"
    "  -h, --help                print this help\n"
    "\n" SPDK_FLAGS_USAGE;

enum {
    FLAG_SOCKET_GROUP = 256,
    FLAG_RPC_GROUP,
    FLAG_MONITOR_SOCKET,
    FLAG_MONITOR_GROUP,
    FLAG_ALWAYS_POLL,
    FLAG_INTERRUPT_MODE,
    FLAG_WAIT_FOR_RPC,
    FLAG_STATE_DIR,
    FLAG_CALL_TIMEOUT,
    FLAG_TRANSPORT,
};

static const char short_options[] = ":S:r:m:c:f:vh" SPDK_SHORT_OPTIONS;
static const struct option long_options[] = {
    {"socket-dir", required_argument, NULL, 'S'},
    {"rpc-socket", required_argument, NULL, 'r'},
    {"cpumask", required_argument, NULL, 'm'},
    {"config", required_argument, NULL, 'c'},
    {"json", required_argument, NULL, 'c'},
    {"pidfile", required_argument, NULL, 'f'},
    {"call-timeout", required_argument, NULL, FLAG_CALL_TIMEOUT},
    {"state-dir", required_argument, NULL, FLAG_STATE_DIR},
    {"socket-group", required_argument, NULL, FLAG_SOCKET_GROUP},
    {"rpc-group", required_argument, NULL, FLAG_RPC_GROUP},
    {"monitor-socket", required_argument, NULL, FLAG_MONITOR_SOCKET},
    {"monitor-group", required_argument, NULL, FLAG_MONITOR_GROUP},
    {"transport", required_argument, NULL, FLAG_TRANSPORT},
    {"always-poll", no_argument, NULL, FLAG_ALWAYS_POLL},
    {"interrupt-mode", no_argument, NULL, FLAG_INTERRUPT_MODE},
    {"wait-for-rpc", no_argument, NULL, FLAG_WAIT_FOR_RPC},
    {"version", no_argument, NULL, 'v'},
    {"help", no_argument, NULL, 'h'},
    SPDK_LONG_OPTIONS,
    {0},
};

static void choose_first_cpu(cpu_set_t *cpus)
{
    cpu_set_t allowed;
    int cpu = 0;

    if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0)
        while (!CPU_ISSET(cpu, &allowed))
            cpu++;
    CPU_ZERO(cpus);
    CPU_SET(cpu, cpus);
}

static int parse_seconds(const char *text, unsigned *seconds, struct error *error)
{
    char *end;
    long number = strtol(text, &end, 10);

    if (*end || number < 1 || number > 86400)
        return fail(error, -EINVAL, "--call-timeout is from 1 to 86400 seconds, not '%.40s'", text);
    *seconds = number;
    return 0;
}

static int take(int option, int long_index, struct flags *flags, struct error *error)
{
    switch (option) {
    case 'S':
        flags->socket_dir = optarg;
        return 0;
    case 'r':
        flags->rpc_socket = optarg;
        return 0;
    case 'm':
        flags->has_cpumask = true;
        return cpumask_parse(optarg, &flags->cpus, error);
    case 'c':
        if (flags->config_path)
            return fail(error, -EINVAL, "only one configuration file can be given");
        flags->config_path = optarg;
        return 0;
    case 'f':
        flags->pid_path = optarg;
        return 0;
    case FLAG_CALL_TIMEOUT:
        return parse_seconds(optarg, &flags->call_timeout_s, error);
    case FLAG_STATE_DIR:
        flags->state_dir = optarg;
        return 0;
    case FLAG_SOCKET_GROUP:
        return account_find_group(optarg, &flags->socket_group, error);
    case FLAG_RPC_GROUP:
        return account_find_group(optarg, &flags->rpc_group, error);
    case FLAG_MONITOR_SOCKET:
        flags->monitor_socket = optarg;
        return 0;
    case FLAG_MONITOR_GROUP:
        return account_find_group(optarg, &flags->monitor_group, error);
    case FLAG_TRANSPORT:
        if (strcmp(optarg, "own") != 0 && strcmp(optarg, "dpdk") != 0)
            return fail(error, -EINVAL, "--transport is 'own' or 'dpdk', not '%s'", optarg);
        flags->transport = optarg;
        return 0;
    case FLAG_ALWAYS_POLL:
    case FLAG_INTERRUPT_MODE:
        flags->always_poll = option == FLAG_ALWAYS_POLL;
        return 0;
    case FLAG_WAIT_FOR_RPC:
        flags->wait_for_rpc = true;
        return 0;
    case 'v':
        puts("ringwayd " RINGWAY_VERSION);
        return 1;
    case 'h':
        fputs(usage, stdout);
        return 1;
    default:
        return spdk_take_flag(option, long_index < 0 ? NULL : long_options[long_index].name, optarg,
                              flags, error);
    }
}

int flags_parse(int argc, char **argv, struct flags *flags, struct error *error)
{
    int option, long_index = -1;

    *flags = (struct flags){.socket_dir = ".",
                            .rpc_socket = DEFAULT_RPC_SOCKET,
                            .socket_group = NO_GROUP,
                            .monitor_group = NO_GROUP,
                            .rpc_group = NO_GROUP};
    choose_first_cpu(&flags->cpus);
    while ((option = getopt_long(argc, argv, short_options, long_options, &long_index)) != -1) {
        if (option == ':')
            return fail(error, -EINVAL, "%s needs a value", argv[optind - 1]);
        if (option == '?' && optopt > 0 && optopt < FLAG_SOCKET_GROUP)
            return fail(error, -EINVAL, "unknown flag -%c", optopt);
        if (option == '?')
            return fail(error, -EINVAL, "unknown flag %s", argv[optind - 1]);

        int rc = take(option, long_index, flags, error);
        if (rc != 0)
            return rc;
        long_index = -1;
    }
    if (flags->monitor_group != NO_GROUP && !flags->monitor_socket)
        return fail(error, -EINVAL, "--monitor-group needs --monitor-socket");
    if (optind < argc)
        return fail(error, -EINVAL, "unexpected argument '%s'", argv[optind]);
    return spdk_finish_flags(flags, error);
}
