#include "target/luks/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "target/rpc/method.h"
#include "target/rpc/wait.h"

#define PROGRAM_NAME "ringway-luks"
#define AT_ONCE 8
#define DEADLINE_S 300
#define STOP_CHECK_MS 100
#define NICENESS 10
/* The process has its socket as standard input, and the copy of the header as standard output. */
#define SOCKET_FD STDIN_FILENO
#define IMAGE_FD STDOUT_FILENO

struct reply {
    struct luks_outcome outcome;
    struct error error; /* its pointers are of no use to another process */
    char reason[32];
};

static sem_t turns;

__attribute__((constructor)) static void count_turns(void)
{
    sem_init(&turns, 0, AT_ONCE);
}

static void confine(void)
{
    FILE *score = fopen("/proc/self/oom_score_adj", "we");

    /* It would inherit the daemon's protection, and a VM would be killed in its place. */
    if (score) {
        fputs("1000", score);
        fclose(score);
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, PROGRAM_NAME);
    setrlimit(RLIMIT_CPU, &(struct rlimit){LUKS_SUBPROCESS_CPU_S, LUKS_SUBPROCESS_CPU_S + 1});
}

void luks_subprocess_main(char **argv)
{
    struct luks_command command;

    if (!argv[0] || strcmp(argv[0], PROGRAM_NAME) != 0)
        return;
    confine();

    struct reply *reply = luks_secret_alloc(sizeof(*reply));
    int image = fcntl(IMAGE_FD, F_DUPFD, STDERR_FILENO + 1);
    /* Nothing that a library prints may land in the header. */
    if (image < 0 || dup2(STDERR_FILENO, IMAGE_FD) < 0 ||
        recv(SOCKET_FD, &command, sizeof(command), 0) != sizeof(command))
        _exit(EXIT_FAILURE);
    reply->error.code = luks_execute_command(&command, image, &reply->outcome, &reply->error);
    snprintf(reply->reason, sizeof(reply->reason), "%s", reply->error.reason ?: "");
    send(SOCKET_FD, reply, sizeof(*reply), MSG_NOSIGNAL);
    luks_secret_free(reply);
    _exit(EXIT_SUCCESS);
}

/* This path is the running program, even once an upgrade has replaced its file. */
const char *luks_subprocess_program = "/proc/self/exe";

static int spawn(int socket, int image, pid_t *pid)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;

    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, SOCKET_FD);
    posix_spawn_file_actions_adddup2(&actions, image, IMAGE_FD);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);

    int rc = -posix_spawn(pid, luks_subprocess_program, &actions, &attributes,
                          (char *[]){PROGRAM_NAME, NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return rc;
}

/* It has this thread's CPUs. Elsewhere than on a reactor's it must not give way: guests wait for
 * it. */
static void give_way_to_reactors(pid_t pid)
{
    cpu_set_t cpus;

    sched_getaffinity(0, sizeof(cpus), &cpus);
    for (unsigned i = 0; i < reactor_count; i++)
        if (CPU_ISSET(reactors[i]->cpu, &cpus))
            setpriority(PRIO_PROCESS, pid, NICENESS);
}

static bool is_stopping(void)
{
    control_lock();
    bool stopping = rpc_waits_have_ended();
    control_unlock();
    return stopping;
}

static int await_reply(int socket, struct reply *reply)
{
    uint64_t deadline = clock_ns() + DEADLINE_S * NS_PER_S;

    while (poll(&(struct pollfd){socket, POLLIN}, 1, STOP_CHECK_MS) <= 0)
        if (is_stopping())
            return -ECANCELED;
        else if (clock_ns() > deadline)
            return -ETIMEDOUT;
    return recv(socket, reply, sizeof(*reply), 0) == sizeof(*reply) ? 0 : -EPIPE;
}

static int adopt_error(const struct reply *reply, const char *title, struct error *error)
{
    static const char *const reasons[] = {"key_missing", "key_exposed", "key_wrong", "not_luks",
                                          "key_costly"};

    error_format(error, reply->error.code, "%s", reply->error.text);
    for (size_t i = 0; i < ARRAY_SIZE(reasons); i++)
        if (strcmp(reply->reason, reasons[i]) == 0)
            error_set_reason(error, reasons[i], "bdev", title);
    return error->code;
}

static int explain_silence(int rc, int status, const char *title, struct error *error)
{
    if (rc == -ECANCELED)
        return fail(error, rc, "the daemon is stopping");
    if (rc == -ETIMEDOUT || (WIFSIGNALED(status) && WTERMSIG(status) == SIGXCPU))
        return fail_for(error, -ETIME, "key_costly", "bdev", title,
                        "the key of '%s' was not derived within %d s of CPU time and %d s in all; "
                        "give it a cheaper key slot with `cryptsetup luksConvertKey`",
                        title, LUKS_SUBPROCESS_CPU_S, DEADLINE_S);
    return fail(error, -EIO, "the process that works on the LUKS header of '%s' has died: %s",
                title, WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it could not start");
}

static int converse(const struct luks_command *command, int image, struct reply *reply,
                    struct error *error)
{
    int ends[2] = {-1, -1}, rc, status = 0;
    pid_t pid = 0;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ||
        send(ends[0], command, sizeof(*command), MSG_NOSIGNAL) < 0)
        rc = last_errno();
    else
        rc = spawn(ends[1], image, &pid);
    close_fd(&ends[1]);
    if (rc < 0) {
        close_fd(&ends[0]);
        return fail(error, rc, "cannot run %.200s for the LUKS header of '%s'",
                    luks_subprocess_program, command->title);
    }
    give_way_to_reactors(pid);
    if ((rc = await_reply(ends[0], reply)) < 0)
        kill(pid, SIGKILL);
    close_fd(&ends[0]);
    waitpid(pid, &status, 0);
    if (rc < 0)
        return explain_silence(rc, status, command->title, error);
    return reply->error.code < 0 ? adopt_error(reply, command->title, error) : 0;
}

int luks_run_command(const struct luks_command *command, int image, struct luks_outcome *outcome,
                     struct error *error)
{
    struct reply *reply = luks_secret_alloc(sizeof(*reply));

    while (sem_wait(&turns) < 0)
        ;
    int rc = converse(command, image, reply, error);
    sem_post(&turns);
    *outcome = reply->outcome;
    luks_secret_free(reply);
    return rc;
}
