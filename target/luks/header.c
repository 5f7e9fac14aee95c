#include "target/luks/header.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "bdev/lvol/transit.h"
#include "target/luks/key_file.h"
#include "target/methods/kinds.h"
#include "target/objects/sync.h"
#include "target/rpc/method.h"
#include "target/rpc/task.h"
#include "target/rpc/wait.h"

#define PIECE_BYTES (64 * KIB)
#define CLAIM_POLL_NS (20 * NS_PER_MS)
#define REFUSAL_NS (60 * NS_PER_S)

/* The retrier comes every second. A key that was refused is not derived again so soon. */
struct refusal {
    uuid_t bdev;
    struct stat key;
    uint64_t until_ns;
    struct error error;
    LIST_ENTRY(refusal) link;
};

static LIST_HEAD(, refusal) refusals;

/* A volume is reached through a window, since a migration may be holding its requests. */
static int transfer(struct bdev *bdev, enum bdev_op op, uint64_t offset, uint64_t length,
                    char *buffer, struct error *error)
{
    bool needs_window = op == BDEV_READ && bdev->ops == &lvol_ops;
    struct bdev *way = needs_window ? lvol_window_open(lvol_of(bdev), error) : bdev;
    int rc;

    if (!way)
        return error->code;
    {
        CONTROL_UNLOCKED("its storage");
        rc = bdev_io_wait(way, op, BDEV_NEVER_HELD, offset, length, buffer);
    }
    if (needs_window)
        lvol_window_close(way);
    return rc < 0 ? fail(error, rc, "cannot %s the LUKS header of '%s'", bdev_op_name(op),
                         bdev_title(bdev))
                  : 0;
}

/* libcryptsetup wants room for data behind the header, which a new volume is yet to be given. */
static int header_alloc(const struct bdev *bdev, uint64_t length, struct luks_header *header,
                        struct error *error)
{
    *header = (struct luks_header){memfd_create("luks", MFD_CLOEXEC), MAP_FAILED, length};
    if (header->fd < 0 ||
        ftruncate(header->fd, align_up(MAX(bdev->size, LUKS_HEADER_BYTES_MAX), MIB)) < 0 ||
        (header->bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, header->fd, 0)) ==
            MAP_FAILED)
        return fail(error, last_errno(), "cannot hold the LUKS header of '%s'", bdev_title(bdev));
    return 0;
}

int luks_header_read(struct bdev *bdev, uint64_t length, struct luks_header *header,
                     struct error *error)
{
    length = MIN(align_up(MIN(length, LUKS_HEADER_BYTES_MAX), bdev->block_size), bdev->size);
    return header_alloc(bdev, length, header, error)
               ?: transfer(bdev, BDEV_READ, 0, length, header->bytes, error);
}

void luks_header_free(struct luks_header *header)
{
    if (header->bytes != MAP_FAILED)
        munmap(header->bytes, header->length);
    close_fd(&header->fd);
}

static int write_changes(struct bdev *bdev, const struct luks_header *old, char *new, uint64_t from,
                         uint64_t to, struct error *error)
{
    int rc = 0;

    for (uint64_t at = from, length; rc == 0 && at < to; at += length)
        if (length = MIN(to - at, PIECE_BYTES), memcmp(old->bytes + at, new + at, length) != 0)
            rc = transfer(bdev, BDEV_WRITE, at, length, new + at, error);
    return rc ?: transfer(bdev, BDEV_FLUSH, 0, 0, NULL, error);
}

/* Key material is durable before any metadata names it, and one copy of that is always whole. */
int luks_header_write(struct bdev *bdev, const struct luks_header *header, uint64_t metadata_bytes,
                      struct error *error)
{
    struct luks_header old;
    int rc = luks_header_read(bdev, header->length, &old, error);
    uint64_t copy = align_up(MIN(metadata_bytes, old.length), bdev->block_size);
    const uint64_t edges[] = {old.length, MIN(2 * copy, old.length), copy, 0};

    for (size_t i = 1; rc == 0 && i < ARRAY_SIZE(edges); i++)
        rc = write_changes(bdev, &old, header->bytes, edges[i], edges[i - 1], error);
    luks_header_free(&old);
    return rc;
}

/* A task may give the lock up only while it has a claim, so it keeps one that nobody asks for. */
static void let_go(const char *title)
{
    objects_sync(false);
    control_drop_claims();
    control_keep("key", title);
}

static struct bdev *take_again(const char *uuid, const char *controller, struct error *error)
{
    uint64_t deadline = clock_ns() + call_timeout_ns;
    struct bdev *bdev = NULL;

    do {
        control_drop_claims();
        if (!controller || objects_claim_controller(controller, error) == 0)
            bdev = bdev_find(uuid, error);
    } while (!bdev && error_is(error, "busy") && clock_ns() < deadline &&
             rpc_wait_for_change(clock_ns() + CLAIM_POLL_NS));
    return bdev;
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           a->st_ctim.tv_sec == b->st_ctim.tv_sec && a->st_ctim.tv_nsec == b->st_ctim.tv_nsec;
}

/* A client's call, which may have changed the header, ends the bdev's refusal. */
static int recall_refusal(const struct refusal *like, struct error *error)
{
    int rc = 0;

    for (struct refusal *each = LIST_FIRST(&refusals), *next; each; each = next) {
        bool is_of_bdev = uuid_compare(each->bdev, like->bdev) == 0;

        next = LIST_NEXT(each, link);
        if (clock_ns() > each->until_ns ||
            (is_of_bdev && !(restoring_state && is_same_file(&each->key, &like->key)))) {
            LIST_REMOVE(each, link);
            free(each);
        } else if (is_of_bdev) {
            *error = each->error;
            rc = error->code;
        }
    }
    return rc;
}

static void note_refusal(const struct refusal *like, const struct error *error)
{
    struct refusal *refusal = must_alloc(sizeof(*refusal));

    *refusal = *like;
    refusal->until_ns = clock_ns() + REFUSAL_NS;
    refusal->error = *error;
    LIST_INSERT_HEAD(&refusals, refusal, link);
}

struct context {
    const struct luks_access *access;
    struct luks_command command;
    char uuid[UUID_STR_LEN];
    struct bdev *bdev; /* NULL while it is not claimed */
    struct refusal refusal;
};

static int come_back(struct context *context, struct error *error)
{
    const struct luks_access *access = context->access;

    if (!(context->bdev = take_again(context->uuid, access->controller, error)))
        return error->code;
    return access->check ? access->check(context->bdev, error) : 0;
}

/* A disk that waits for its key costs no more than this. */
static int look_for_key(struct context *context, struct error *error)
{
    int rc;

    let_go(context->command.title);
    context->bdev = NULL;
    {
        CONTROL_UNLOCKED("its key file");
        rc = key_file_stat(context->command.key_file, context->command.title, &context->refusal.key,
                           error);
    }
    return rc ?: recall_refusal(&context->refusal, error) ?: come_back(context, error);
}

static int send_off(struct context *context, const struct luks_header *header,
                    struct luks_outcome *outcome, struct error *error)
{
    int rc;

    let_go(context->command.title);
    context->bdev = NULL;
    {
        CONTROL_UNLOCKED("its key to be derived");
        rc = luks_run_command(&context->command, header->fd, outcome, error);
    }
    /* A failure with no reason is not the key's or the header's, and may pass at once. */
    if (rc < 0 && restoring_state && error->reason)
        note_refusal(&context->refusal, error);
    return rc ?: come_back(context, error);
}

/* Each change of a header shows in its first block, or in that of LUKS2's second copy as well. */
static int check_unchanged(struct bdev *bdev, const char start[4 * KIB], struct error *error)
{
    struct luks_header now;
    int rc = luks_header_read(bdev, 4 * KIB, &now, error);

    if (rc == 0 && memcmp(now.bytes, start, MIN(now.length, 4 * KIB)) != 0)
        rc = fail_for(error, -EBUSY, "busy", "bdev", bdev_title(bdev),
                      "the LUKS header of '%s' has changed meanwhile", bdev_title(bdev));
    luks_header_free(&now);
    return rc;
}

static int bring_home(const struct context *context, struct luks_header *header,
                      const struct luks_outcome *outcome, struct error *error)
{
    struct bdev *bdev = context->bdev;
    /* Behind the header is data, which a guest may have changed since it was copied. */
    struct luks_header own = {
        -1, header->bytes,
        align_down(MIN(header->length, outcome->geometry.offset), bdev->block_size)};
    const struct luks_access *access = context->access;
    int rc = access->make_room ? access->make_room(bdev, access, &outcome->geometry, error) : 0;

    return rc ?: luks_header_write(bdev, &own, outcome->metadata_bytes, error);
}

static uint64_t header_bytes_of(const struct bdev *bdev)
{
    return bdev->holds_ciphertext ? lvol_of(bdev)->record.encryption.header_bytes
                                  : LUKS_HEADER_BYTES_MAX;
}

static int travel(struct context *context, struct luks_outcome *outcome, struct error *error)
{
    enum luks_action action = context->command.action;
    struct bdev *bdev = context->bdev;
    struct luks_header header;
    char start[4 * KIB];
    int rc = action == LUKS_FORMAT ? header_alloc(bdev, LUKS_OWN_HEADER_BYTES, &header, error)
                                   : luks_header_read(bdev, header_bytes_of(bdev), &header, error);

    if (rc == 0) {
        memcpy(start, header.bytes, MIN(header.length, sizeof(start)));
        rc = send_off(context, &header, outcome, error);
    }
    if (rc == 0 && action != LUKS_FORMAT)
        rc = check_unchanged(context->bdev, start, error);
    if (rc == 0 && action != LUKS_UNLOCK && action != LUKS_INSPECT)
        rc = bring_home(context, &header, outcome, error);
    luks_header_free(&header);
    return rc;
}

int luks_access(struct bdev **bdev, const struct luks_access *access, struct luks_outcome *outcome,
                struct error *error)
{
    struct context context = {access, access->command};

    snprintf(context.command.title, sizeof(context.command.title), "%s", bdev_title(*bdev));
    uuid_unparse_lower((*bdev)->uuid, context.uuid);
    uuid_copy(context.refusal.bdev, (*bdev)->uuid);

    int rc = (access->command.action == LUKS_INSPECT ? come_back : look_for_key)(&context, error)
                 ?: travel(&context, outcome, error);
    *bdev = context.bdev;
    return rc;
}

int luks_access_keyless(struct bdev **bdev, const struct luks_access *access,
                        struct luks_geometry *geometry, struct error *error)
{
    struct luks_outcome *outcome = luks_secret_alloc(sizeof(*outcome));
    int rc = luks_access(bdev, access, outcome, error);

    *geometry = outcome->geometry;
    luks_secret_free(outcome);
    return rc;
}
