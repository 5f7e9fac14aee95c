/* ringwayd: starts the parts in order, waits for a signal, and stops them in reverse. */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/cpumask.h"
#include "base/log.h"
#include "bdev/backends/file/lock.h"
#include "bdev/backends/nbd.h"
#include "bdev/backends/rbd.h"
#include "bdev/core/bdev.h"
#include "bdev/lvol/memory_log.h"
#include "nvme/tcp/fence.h"
#include "target/command_line.h"
#include "target/luks/subprocess.h"
#include "target/objects/restore.h"
#include "target/objects/retrier.h"
#include "target/objects/save.h"
#include "target/rpc/method.h"
#include "target/rpc/server.h"
#include "target/rpc/task.h"
#include "target/startup.h"
#include "target/state_dir.h"
#include "target/stop.h"
#include "target/supervisor.h"
#include "target/sweeper.h"
#include "target/take_down.h"
#include "vhost/session/balancer.h"
#include "vhost/session/controller.h"
#include "vhost/transport/transport.h"

#define EXIT_USAGE 2

/* Before there are threads, which inherit the signal mask. */
static void prepare_process(void)
{
    struct rlimit files;

    umask(0077); /* no socket is open to others, even for a moment */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    stop_block_signals();

    /* Each queue takes two descriptors, and each connection four. */
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static int write_pid_file(const char *path, struct error *error)
{
    FILE *file = fopen(path, "we");

    if (file) {
        fchmod(fileno(file), 0644);
        fprintf(file, "%d\n", (int)getpid());
    }
    if (!file || fclose(file) != 0)
        return fail(error, last_errno(), "cannot write the pid file '%s'", path);
    return 0;
}

static int apply_config(struct error *error)
{
    struct control_task task;

    control_task_begin(&task, "the configuration file");
    int rc = startup_finish(error);
    control_task_end();
    return rc;
}

static int configure(const struct flags *flags, struct error *error)
{
    int rc = state_load(flags->state_dir, error);

    if (rc > 0 && flags->config_path)
        log_info("'%s' is not applied: the saved state takes its place", flags->config_path);
    if (rc > 0)
        startup_set_config(NULL);
    if (rc < 0 || (rc = retrier_start(error)) < 0)
        return rc;
    return flags->wait_for_rpc ? 0 : apply_config(error);
}

static int serve(const struct flags *flags, struct error *error)
{
    char cpus[CPUMASK_TEXT_BYTES];

    control_lock();
    int rc = configure(flags, error);
    control_unlock();
    if (rc < 0 || (flags->pid_path && (rc = write_pid_file(flags->pid_path, error)) < 0))
        return rc;
    if ((rc = rpc_server_start(error)) == 0) {
        log_info("ringwayd %s is ready: reactors on %s, RPC at %s", RINGWAY_VERSION,
                 cpumask_format(&flags->cpus, cpus),
                 flags->no_rpc_server ? "no socket" : flags->rpc_socket);
        control_lock();
        retrier_await_openings();
        control_unlock();
        supervisor_ready();
        log_info("stopping on SIG%s", sigabbrev_np(stop_await_signal()));
        supervisor_stopping(call_timeout_ns);
    }
    if (flags->pid_path)
        unlink(flags->pid_path);
    return rc;
}

static int run(const struct flags *flags, struct error *error)
{
    int rc = reactors_start(&flags->cpus, flags->always_poll, error);

    if (rc < 0)
        return rc;
    bdevs_start();
    rc = state_dir_open(flags->state_dir, error)
             ?: vhost_start(flags->socket_dir, flags->socket_group, error);

    bool has_vhost = rc == 0;
    if (has_vhost) {
        lvol_memory_logs_start(flags->socket_dir);
        balancer_start();
        rc = serve(flags, error);
        stop_begin();
        rpc_server_stop_clients();
        stop_background_work();
        balancer_stop();
    }
    take_down(has_vhost);
    state_dir_close();
    reactors_stop();
    return rc;
}

static int start(const struct flags *flags, struct error *error)
{
    if (flags->config_path) {
        struct config *config = config_read(flags->config_path, error);

        if (!config)
            return error->code;
        startup_set_config(config);
    }
    /* The RPC socket comes first and goes last: it keeps a second daemon off our disks. */
    int rc =
        flags->no_rpc_server ? 0 : rpc_server_listen(flags->rpc_socket, flags->rpc_group, error);
    rc = rc ?: rpc_server_listen_monitor(flags->monitor_socket, flags->monitor_group, error);
    if (rc == 0) {
        bdev_rbd_set_owner(flags->rpc_socket);
        if (flags->no_rpc_server)
            nvme_tcp_fence_start(flags->socket_dir, "/");
        else
            nvme_tcp_fence_start(flags->rpc_socket, "");
        rc = run(flags, error);
    }
    rpc_server_close();
    startup_set_config(NULL);
    return rc;
}

/* Each transport is a program of its own, so that the plain one needs no DPDK. They lie together.
 */
static int change_program(const char *transport, char **argv, struct error *error)
{
    char path[PATH_MAX + sizeof("-dpdk")];

    if (!realpath("/proc/self/exe", path))
        return fail(error, last_errno(), "cannot find the program's own path");
    if (strcmp(transport, "dpdk") != 0)
        return fail(error, -EINVAL, "%.300s has only the transport 'dpdk'", path);
    memcpy(path + strlen(path), "-dpdk", sizeof("-dpdk"));
    execv(path, argv);
    return fail(error, last_errno(),
                "cannot run %.300s: %s. Install the package ringway-dpdk, or run `make dpdk`", path,
                strerror(errno));
}

int main(int argc, char **argv)
{
    luks_subprocess_main(argv);

    struct flags flags;
    struct error error;
    int rc = flags_parse(argc, argv, &flags, &error);

    if (rc == 0 && flags.transport && strcmp(flags.transport, transport_traits.name) != 0)
        rc = change_program(flags.transport, argv, &error);
    if (rc < 0)
        fprintf(stderr, "ringwayd: %s\nTry 'ringwayd --help'.\n", error.text);
    if (rc != 0)
        return rc < 0 ? EXIT_USAGE : EXIT_SUCCESS;

    prepare_process();
    backing_lock_set_owner(flags.rpc_socket);
    rc = sweeper_start(&error);
    log_start();
    if (flags.call_timeout_s)
        call_timeout_ns = flags.call_timeout_s * NS_PER_S;
    rc = rc ?: stop_watch(call_timeout_ns, &error) ?: start(&flags, &error);
    if (rc == -EINVAL)
        log_error("%s", error.text);
    else if (rc == -EMFILE)
        log_error("%s: %s; raise the limit (LimitNOFILE, ulimit -n)", strerror(-rc), error.text);
    else if (rc < 0)
        log_error("%s: %s", strerror(-rc), error.text);
    log_stop();

    int status = rc < 0 || startup_has_failed() ? EXIT_FAILURE : EXIT_SUCCESS;
    if (bdev_rbd_has_threads() || bdev_nbd_has_threads())
        _exit(status);
    return status;
}
