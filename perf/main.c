/* ringway-perf: a load generator for vhost-user sockets, bdev stacks and NVMe drives. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "perf/commands.h"
#include "perf/report.h"

#define EXIT_USAGE 2

static const struct command_entry {
    const char *name;
    enum command command;
    const char *operand;
    const char *summary;
    int (*function)(struct run *run, struct error *error);
} commands[] = {
    {"vhost", COMMAND_VHOST, "SOCKET...",
     "Play one VM for each vhost-user socket, all from one thread.", command_vhost},
    {"bdev", COMMAND_BDEV, "SPEC...",
     "Drive bdevs in this process: null[:SIZE], malloc[:SIZE], uring:PATH, aio:PATH,\n"
     "    uring_cmd:PATH or nvme:ADDRESS.",
     command_bdev},
    {"nvme", COMMAND_NVME, "ADDRESS...",
     "Drive the queue pairs of NVMe drives that are bound to vfio-pci.", command_nvme},
};

static const char data_warning[] =
    "The default is reads only. A --read-percent below 100 writes, which DESTROYS DATA.\n";

static void print_overview(FILE *stream)
{
    for (unsigned i = 0; i < ARRAY_SIZE(commands); i++)
        fprintf(stream, "ringway-perf %s [FLAGS] %s\n    %s\n", commands[i].name,
                commands[i].operand, commands[i].summary);
    fprintf(stream, "\n%s`ringway-perf COMMAND --help` lists the flags.\n", data_warning);
}

static int usage_error(const struct command_entry *entry, const char *text)
{
    fprintf(stderr, "ringway-perf: %s\nSee `ringway-perf %s --help`.\n", text, entry->name);
    return EXIT_USAGE;
}

/* A VM takes two descriptors, and two more for each queue. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static int run_command(const struct command_entry *entry, int argc, char **argv)
{
    struct options options;
    struct run run = {.options = &options};
    struct error error;

    if (options_parse(&options, entry->command, argc, argv, &error) < 0)
        return usage_error(entry, error.text);
    if (options.help) {
        printf("ringway-perf %s [FLAGS] %s\n\n%s\n%s\n", entry->name, entry->operand,
               entry->summary, data_warning);
        options_print_help(entry->command);
        return EXIT_SUCCESS;
    }
    if (!options.operand_count) {
        error_format(&error, -EINVAL, "'%s' needs %s", entry->name, entry->operand);
        return usage_error(entry, error.text);
    }

    clock_init();
    raise_descriptor_limit();
    int rc = entry->function(&run, &error);
    if (rc == 0) {
        (options.json ? report_json : report_text)(&run);
        if (fflush(stdout) != 0 || ferror(stdout))
            rc = fail(&error, last_errno(), "cannot print the result: %s", strerror(errno));
    }
    run_destroy(&run);
    if (rc < 0)
        fprintf(stderr, "ringway-perf: %s\n", error.text);
    return rc < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : "";

    for (unsigned i = 0; i < ARRAY_SIZE(commands); i++) {
        if (strcmp(name, commands[i].name) == 0)
            return run_command(&commands[i], argc - 1, argv + 1);
    }
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        print_overview(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--version") == 0) {
        puts("ringway-perf " RINGWAY_VERSION);
        return EXIT_SUCCESS;
    }
    if (argc > 1)
        fprintf(stderr, "ringway-perf: there is no command '%s'\n\n", name);
    print_overview(stderr);
    return EXIT_USAGE;
}
