#include "bdev/backends/spec.h"

#include <string.h>

#include "base/size.h"
#include "bdev/backends/file.h"
#include "bdev/backends/memory.h"
#include "bdev/backends/nvme.h"

#define SECTOR_BYTES 512

static void ignore_namespace(struct bdev *bdev)
{
}

/* The drive's first namespace that can be served. */
static int create_on_drive(const struct bdev_file_options *options, struct bdev **bdev,
                           struct error *error)
{
    const struct nvme_namespace *ns;
    struct nvme_drive *drive;

    int rc = nvme_drive_attach(options->name, options->path, ignore_namespace, &drive, error);
    if (rc < 0)
        return rc;
    nvme_foreach_namespace (ns, drive->controller)
        if ((*bdev = nvme_drive_bdev(drive, ns)))
            return 0;
    return fail(error, -ENODEV, "%s has no namespace that can be served", options->path);
}

/* Exactly one of the functions is set. */
static const struct kind {
    const char *name;
    uint64_t default_bytes;
    int (*create_in_memory)(const struct bdev_memory_options *, struct bdev **, struct error *);
    int (*create_on_file)(const struct bdev_file_options *, struct bdev **, struct error *);
} kinds[] = {
    {"null", 64 * GIB, .create_in_memory = bdev_null_create},
    {"malloc", 256 * MIB, .create_in_memory = bdev_malloc_create},
    {"uring", .create_on_file = bdev_uring_create},
    {"aio", .create_on_file = bdev_aio_create},
    {"uring_cmd", .create_on_file = bdev_uring_cmd_create},
    {"nvme", .create_on_file = create_on_drive},
};

static int create_in_memory(const struct kind *kind, const char *name, const char *size,
                            struct bdev **bdev, struct error *error)
{
    uint64_t bytes = kind->default_bytes;

    if (size && (parse_size(size, &bytes) < 0 || !bytes || bytes % SECTOR_BYTES))
        return fail(error, -EINVAL, "%s needs a size in whole sectors, such as 64M, not '%s'",
                    kind->name, size);
    struct bdev_memory_options memory = {
        .name = name, .num_blocks = bytes / SECTOR_BYTES, .block_size = SECTOR_BYTES};
    return kind->create_in_memory(&memory, bdev, error);
}

int bdev_create_from_spec(const char *name, const char *spec, bool read_only, struct bdev **bdev,
                          struct error *error)
{
    size_t length = strcspn(spec, ":");
    const char *argument = spec[length] ? spec + length + 1 : NULL;

    for (const struct kind *kind = kinds; kind < kinds + ARRAY_SIZE(kinds); kind++) {
        if (strlen(kind->name) != length || strncmp(kind->name, spec, length) != 0)
            continue;
        if (kind->create_in_memory)
            return create_in_memory(kind, name, argument, bdev, error);

        struct bdev_file_options file = {.name = name, .path = argument, .read_only = read_only};
        if (argument && *argument)
            return kind->create_on_file(&file, bdev, error);
    }
    return fail(error, -EINVAL,
                "'%.200s' is none of null[:SIZE], malloc[:SIZE], uring:PATH, aio:PATH, "
                "uring_cmd:PATH, nvme:ADDRESS",
                spec);
}
