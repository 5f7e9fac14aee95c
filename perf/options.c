#include "perf/options.h"

#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/cpumask.h"
#include "base/size.h"
#include "perf/chain.h"

#define ANY_COMMAND (COMMAND_VHOST | COMMAND_BDEV | COMMAND_NVME)
#define DEFAULT_SECONDS 10
#define DEFAULT_RING_SIZE 128 /* QEMU's */
#define MAX_SECONDS 100000000
#define MAX_PID (1 << 22) /* above any that Linux gives */
#define FIRST_LONG_CODE 256
#define FIELD(name) offsetof(struct options, name)

enum value_kind {
    VALUE_NONE,
    VALUE_NUMBER,
    VALUE_SIZE,
    VALUE_SECONDS,
    VALUE_PERCENT,
    VALUE_CPUS,
};

static const char *const value_names[] = {"", "N", "SIZE", "SECONDS", "PERCENT", "MASK"};

struct flag {
    const char *name;
    char letter;
    unsigned commands;
    enum value_kind kind;
    size_t field;
    uint64_t min, max;
    const char *help;
};

static const struct flag flags[] = {
    {"depth", 'q', ANY_COMMAND, VALUE_NUMBER, FIELD(depth), 1, MAX_DEPTH,
     "requests in flight on each queue (64)"},
    {"block-size", 'b', ANY_COMMAND, VALUE_SIZE, FIELD(block_bytes), SECTOR_BYTES, 1 << 30,
     "size of a request (4k)"},
    {"read-percent", 'r', ANY_COMMAND, VALUE_PERCENT, FIELD(read_percent), 0, 100,
     "share of reads (100); the rest are writes, which DESTROY DATA"},
    {"flush-percent", 0, ANY_COMMAND, VALUE_PERCENT, FIELD(flush_percent), 0, 100,
     "share of flushes among all requests (0)"},
    {"sequential", 0, ANY_COMMAND, VALUE_NONE, FIELD(sequential), 0, 0,
     "ascending offsets, not random ones"},
    {"size", 0, ANY_COMMAND, VALUE_SIZE, FIELD(size_bytes), SECTOR_BYTES, INT64_MAX,
     "use only this much, from the start of each disk"},
    {"misalign", 0, ANY_COMMAND, VALUE_NUMBER, FIELD(misalign_bytes), 0, 4095,
     "start each buffer N bytes off its alignment (0)"},
    {"verify", 0, ANY_COMMAND, VALUE_NONE, FIELD(verify), 0, 0,
     "stamp what is written, and check what is read"},
    {"seed", 0, ANY_COMMAND, VALUE_NUMBER, FIELD(seed), 0, INT64_MAX,
     "seed of the offsets and the mix (1)"},
    {"time", 't', ANY_COMMAND, VALUE_SECONDS, FIELD(seconds), 1, MAX_SECONDS,
     "measure for this long (10, or no limit with --count)"},
    {"count", 'n', ANY_COMMAND, VALUE_NUMBER, FIELD(count), 1, INT64_MAX,
     "stop after N requests to each disk"},
    {"warmup", 0, ANY_COMMAND, VALUE_SECONDS, FIELD(warmup_seconds), 0, MAX_SECONDS,
     "run for this long before measuring (0)"},
    {"timeout", 0, ANY_COMMAND, VALUE_SECONDS, FIELD(timeout_seconds), 1, MAX_SECONDS,
     "fail when an answer takes longer (30)"},
    {"cpumask", 'm', COMMAND_VHOST, VALUE_CPUS, FIELD(cpus), 0, 0,
     "run on these CPUs, such as 0x2 or [1]"},
    {"cpumask", 'm', COMMAND_BDEV | COMMAND_NVME, VALUE_CPUS, FIELD(cpus), 0, 0,
     "one reactor on each of these CPUs, such as 0x3 or [0,2-3]"},
    {"split", 0, COMMAND_BDEV, VALUE_NUMBER, FIELD(split), 1, 1024, "split the bdev into N disks"},
    {"volume", 0, COMMAND_BDEV, VALUE_NUMBER, FIELD(volume_depth), 1, 1000,
     "drive a full logical volume of N layers, on null or malloc"},
    {"scsi", 0, COMMAND_VHOST, VALUE_NONE, FIELD(scsi), 0, 0, "the sockets are SCSI controllers"},
    {"target", 0, COMMAND_VHOST, VALUE_NUMBER, FIELD(scsi_target), 0, 255,
     "with --scsi, the disk's target (0)"},
    {"lun", 0, COMMAND_VHOST, VALUE_NUMBER, FIELD(scsi_lun), 0, 255, "with --scsi, its LUN (0)"},
    {"namespace", 0, COMMAND_NVME, VALUE_NUMBER, FIELD(nsid), 1, UINT32_MAX - 1,
     "the namespace to use on each drive (the first)"},
    {"queues", 0, COMMAND_VHOST, VALUE_NUMBER, FIELD(queues), 1, 256, "queues of each VM (1)"},
    {"ring-size", 0, COMMAND_VHOST, VALUE_NUMBER, FIELD(ring_size), 4, MAX_RING_SIZE,
     "descriptors in a ring (128, or what the depth needs)"},
    {"packed", 0, COMMAND_VHOST, VALUE_NONE, FIELD(packed), 0, 0, "packed rings, not split ones"},
    {"no-indirect", 0, COMMAND_VHOST, VALUE_NONE, FIELD(no_indirect), 0, 0,
     "direct chains, not indirect descriptors"},
    {"no-event-idx", 0, COMMAND_VHOST, VALUE_NONE, FIELD(no_event_idx), 0, 0, "decline EVENT_IDX"},
    {"reconnect", 0, COMMAND_VHOST, VALUE_NONE, FIELD(reconnect), 0, 0,
     "ride through restarts of the target"},
    {"no-inflight", 0, COMMAND_VHOST, VALUE_NONE, FIELD(no_inflight), 0, 0,
     "decline the in-flight record"},
    {"interrupts", 0, COMMAND_VHOST, VALUE_NONE, FIELD(interrupts), 0, 0,
     "sleep until an interrupt; do not poll"},
    {"rate", 0, COMMAND_VHOST, VALUE_NUMBER, FIELD(rate), 1, 100000000,
     "start N requests a second on each queue, evenly, within the depth"},
    {"hugepages", 0, COMMAND_VHOST, VALUE_NONE, FIELD(hugepages), 0, 0,
     "guest memory on 2 MiB hugepages"},
    {"batch", 0, COMMAND_VHOST, VALUE_NUMBER, FIELD(batch), 1, MAX_BATCH,
     "most requests reaped and resubmitted at once (32)"},
    {"pause", 0, COMMAND_VHOST, VALUE_NONE, FIELD(pause), 0, 0,
     "wait for SIGCONT before the first request and after the last"},
    {"watch", 0, COMMAND_VHOST, VALUE_NUMBER, FIELD(watched_pid), 1, MAX_PID,
     "put the CPU time of process N, the target, in the JSON"},
    {"json", 0, ANY_COMMAND, VALUE_NONE, FIELD(json), 0, 0, "print the result as JSON"},
    {"quiet", 0, ANY_COMMAND, VALUE_NONE, FIELD(quiet), 0, 0, "no progress on standard error"},
    {"help", 'h', ANY_COMMAND, VALUE_NONE, FIELD(help), 0, 0, "print this help"},
};

static int parse_cpus(const char *text, cpu_set_t *cpus, struct error *error)
{
    cpu_set_t available;

    int rc = cpumask_parse(text, cpus, error);
    if (rc < 0 || sched_getaffinity(0, sizeof(available), &available) < 0)
        return rc;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, cpus) && !CPU_ISSET(cpu, &available))
            return fail(error, -EINVAL, "--cpumask: CPU %d is not available", cpu);
    }
    return 0;
}

static int parse_whole(const struct flag *flag, const char *text, uint64_t *value,
                       struct error *error)
{
    bool is_size = flag->kind == VALUE_SIZE;
    const char *rest = parse_digits(text, value);
    bool valid = is_size ? parse_size(text, value) == 0 : rest && !*rest;

    if (valid && *value >= flag->min && *value <= flag->max)
        return 0;
    return fail(error, -EINVAL, "--%s needs %s from %" PRIu64 " to %" PRIu64 ", not '%s'",
                flag->name, is_size ? "a size (such as 4k or 1M)" : "a whole number", flag->min,
                flag->max, text);
}

/* For a real number, a `min` of 1 means "above zero". */
static int parse_real(const struct flag *flag, const char *text, double *value, struct error *error)
{
    char *end;

    *value = strtod(text, &end);
    if (end != text && !*end && (flag->min ? *value > 0 : *value >= 0) && *value <= flag->max)
        return 0;
    return fail(error, -EINVAL, "--%s needs a number %s 0, up to %" PRIu64 ", not '%s'", flag->name,
                flag->min ? "above" : "from", flag->max, text);
}

static int set_flag(struct options *options, const struct flag *flag, const char *text,
                    struct error *error)
{
    void *field = (char *)options + flag->field;

    switch (flag->kind) {
    case VALUE_NUMBER:
    case VALUE_SIZE:
        return parse_whole(flag, text, field, error);
    case VALUE_SECONDS:
    case VALUE_PERCENT:
        return parse_real(flag, text, field, error);
    case VALUE_CPUS:
        return parse_cpus(text, field, error);
    case VALUE_NONE:
        *(bool *)field = true;
    }
    return 0;
}

static int flag_code(const struct flag *flag)
{
    return flag->letter ? flag->letter : FIRST_LONG_CODE + (int)(flag - flags);
}

static int read_flags(struct options *options, int argc, char **argv, struct error *error)
{
    struct option longs[ARRAY_SIZE(flags) + 1] = {0};
    char letters[2 * ARRAY_SIZE(flags) + 2] = ":";
    unsigned long_count = 0, letter_count = 1;
    int code;

    for (const struct flag *flag = flags; flag < flags + ARRAY_SIZE(flags); flag++) {
        if (!(flag->commands & options->command))
            continue;
        bool has_value = flag->kind != VALUE_NONE;
        longs[long_count++] = (struct option){flag->name, has_value, NULL, flag_code(flag)};
        if (flag->letter)
            letters[letter_count++] = flag->letter;
        if (flag->letter && has_value)
            letters[letter_count++] = ':';
    }
    while ((code = getopt_long(argc, argv, letters, longs, NULL)) != -1) {
        const struct flag *flag = flags;
        while (flag < flags + ARRAY_SIZE(flags) && flag_code(flag) != code)
            flag++;
        if (code == ':')
            return fail(error, -EINVAL, "%s needs a value", argv[optind - 1]);
        if (code == '?' && optopt > 0 && optopt < FIRST_LONG_CODE)
            return fail(error, -EINVAL, "'%s' has no flag -%c", argv[0], optopt);
        if (code == '?')
            return fail(error, -EINVAL, "'%s' has no flag %s", argv[0], argv[optind - 1]);
        int rc = set_flag(options, flag, optarg, error);
        if (rc < 0)
            return rc;
    }
    options->operands = argv + optind;
    options->operand_count = argc - optind;
    return 0;
}

static int choose_ring_size(struct options *options, struct error *error)
{
    uint64_t needed = options->depth * (options->no_indirect ? CHAIN_MAX_SEGMENTS : 1);

    if (!options->ring_size) {
        options->ring_size = DEFAULT_RING_SIZE;
        while (options->ring_size < needed)
            options->ring_size *= 2;
    }
    if (!options->packed && !is_power_of_two(options->ring_size))
        return fail(error, -EINVAL, "--ring-size of a split ring must be a power of two");
    if (options->ring_size < needed)
        return fail(error, -EINVAL, "--depth %" PRIu64 " needs a --ring-size of at least %" PRIu64,
                    options->depth, needed);
    return 0;
}

int options_parse(struct options *options, enum command command, int argc, char **argv,
                  struct error *error)
{
    *options = (struct options){
        .command = command,
        .command_name = argv[0],
        .depth = 64,
        .block_bytes = 4096,
        .read_percent = 100,
        .seed = 1,
        .timeout_seconds = 30,
        .queues = 1,
        .batch = 32,
    };
    int rc = read_flags(options, argc, argv, error);
    if (rc < 0 || options->help)
        return rc;
    if (options->block_bytes % SECTOR_BYTES)
        return fail(error, -EINVAL, "--block-size must be a multiple of %d", SECTOR_BYTES);
    if (options->count && options->warmup_seconds > 0)
        return fail(error, -EINVAL, "--warmup goes with --time, not with --count");
    if (!options->scsi && (options->scsi_target || options->scsi_lun))
        return fail(error, -EINVAL, "--target and --lun go with --scsi");
    if (options->verify && options->flush_percent == 100)
        return fail(error, -EINVAL, "--verify has nothing to check with only flushes");
    if (options->watched_pid && clock_getcpuclockid(options->watched_pid, &options->watched_clock))
        return fail(error, -EINVAL, "--watch: there is no process %" PRIu64, options->watched_pid);
    if (!options->count && options->seconds == 0)
        options->seconds = DEFAULT_SECONDS;
    return choose_ring_size(options, error);
}

void options_print_help(enum command command)
{
    for (const struct flag *flag = flags; flag < flags + ARRAY_SIZE(flags); flag++) {
        char usage[40];

        if (!(flag->commands & command))
            continue;
        snprintf(usage, sizeof(usage), "--%s %s", flag->name, value_names[flag->kind]);
        if (flag->letter)
            printf("  -%c, %-24s %s\n", flag->letter, usage, flag->help);
        else
            printf("      %-24s %s\n", usage, flag->help);
    }
}
