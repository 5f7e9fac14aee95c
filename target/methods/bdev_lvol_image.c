/*
 * Methods that move images in and out. The data goes through the RPC socket, as NBD or as base64,
 * so the daemon opens no file on a client's behalf, and needs no right to.
 */
#include <stdlib.h>
#include <string.h>

#include "base/base64.h"
#include "base/control.h"
#include "base/dma.h"
#include "bdev/core/extents.h"
#include "target/methods/bdev_lvol.h"
#include "target/methods/jobs.h"
#include "target/nbd/import.h"
#include "target/rpc/client.h"

/** @section Import and export (backup.md) */

#define PIECE_BYTES_MAX (4 * MIB)

/* A copy of a volume that is being written would be of no moment in time. */
static struct lvol *find_still(const char *name, struct error *error)
{
    struct lvol *lvol = find_volume(name, error);

    return lvol && lvol_check_whole(lvol, error) == 0 && nbd_check_still(&lvol->bdev, error) == 0
               ? lvol
               : NULL;
}

json_t *describe_transfer(struct job *job, const struct bdev *bdev)
{
    return json_pack("{sI so sI si}", "job", (json_int_t)job_id(job), "uuid",
                     uuid_to_json(bdev->uuid), "size", (json_int_t)bdev->size, "block_size",
                     bdev->block_size);
}

/**
 * Start a transfer into a new volume or, with `base_id`, of a delta onto an old one.
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @param size: Bytes
 * @param image_id, snapshot_name: For a backup or a delta
 * @param base_id: For a delta
 * @param labels (object of strings): The new volume's. A delta leaves its volume's as they are
 * @returns Started: job, and the uuid, size and block_size of the unfinished volume
 * @python lvs_name, lvol_name, size
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_import)
{
    const char *uuid = NULL, *store_name = NULL, *image_id = NULL, *base_id = NULL;
    struct import_options options = {0};
    json_t *labels = NULL;
    struct lvol *lvol;
    struct job *job;

    if (!rpc_parse(
            params, error, REQUIRED("lvol_name", &options.name), REQUIRED("size", &options.size),
            OPTIONAL("uuid", &uuid), OPTIONAL("lvs_name", &store_name),
            OPTIONAL("image_id", &image_id), OPTIONAL("snapshot_name", &options.snapshot_name),
            OPTIONAL("base_id", &base_id), OPTIONAL("block_size", &options.block_size),
            OPTIONAL("bytes_per_sec", &options.bytes_per_second), OPTIONAL("labels", &labels)) ||
        !parse_labels(labels, &options.labels, error) ||
        !parse_uuid(image_id, options.image_id, error) ||
        !parse_uuid(base_id, options.base_id, error) ||
        check_job_rate(options.bytes_per_second, error) < 0 ||
        !(options.store = find_store(uuid, store_name, error)) ||
        import_start(&options, &job, &lvol, error) < 0)
        return NULL;
    return describe_transfer(job, &lvol->bdev);
}

/**
 * Grow a volume that is being imported to `size` bytes, in whole blocks.
 *
 * @param size: Bytes
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_grow_import)
{
    struct lvol *lvol;
    const char *name;
    uint64_t size;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("size", &size)) ||
        !(lvol = find_volume(name, error)))
        return NULL;
    return rpc_true_unless(
        lvol->record.flags & LVOL_IMPORTING
            ? lvol_resize(lvol, size, error)
            : fail(error, -EPERM, "volume '%s' is not being imported", lvol->bdev.alias));
}

static json_t *image_id_to_json(const struct lvol *lvol)
{
    return lvol && image_id_of(lvol) ? uuid_to_json(image_id_of(lvol)) : json_null();
}

/**
 * Start a transfer out of a volume, and keep writers off it until that ends.
 *
 * @returns StartedExport: job, uuid, size, block_size, image_id, base_id
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_export)
{
    const char *name, *since_name = NULL;
    struct lvol *lvol, *since = NULL;
    struct transfer_options options = {0};
    struct job *job;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("since", &since_name),
                   OPTIONAL("bytes_per_sec", &options.bytes_per_second)) ||
        check_job_rate(options.bytes_per_second, error) < 0 || !(lvol = find_still(name, error)) ||
        (since_name && !(since = find_volume(since_name, error))))
        return NULL;
    options.bdev = &lvol->bdev;
    options.since = since ? &since->bdev : NULL;
    if (transfer_start(&options, &job, error) < 0)
        return NULL;

    json_t *result = describe_transfer(job, &lvol->bdev);
    json_object_set_new(result, "encrypted", json_boolean(lvol_is_encrypted(lvol)));
    json_object_set_new(result, "image_id", image_id_to_json(lvol));
    json_object_set_new(result, "base_id", image_id_to_json(since));
    return result;
}

/**
 * Turn this connection into an NBD connection of a transfer. The job fails if the first is closed
 * before `transfer_end`.
 *
 * @returns None: true. After that line, the connection speaks NBD
 * @python by hand
 */
RPC_METHOD_THAT(RPC_LOOKS, transfer_connect)
{
    uint64_t id;

    if (!rpc_parse(params, error, REQUIRED("job", &id)) || !transfer_find(id, error))
        return NULL;
    rpc_client_hand_over(transfer_take_client, id);
    return json_true();
}

/** Say how much will be moved, for the job's progress. */
RPC_METHOD_THAT(RPC_LOOKS, transfer_set_total)
{
    struct job *job;
    uint64_t id, bytes;

    if (!rpc_parse(params, error, REQUIRED("job", &id), REQUIRED("total_bytes", &bytes)) ||
        !(job = transfer_find(id, error)))
        return NULL;
    job_set_total(job, bytes);
    return json_true();
}

/**
 * Report that all was moved, or why not.
 *
 * @param failure: Why not, as text
 * @returns None: true. The job then ends, and tells the outcome
 * @python job, failure
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, transfer_end)
{
    const char *why = NULL;
    struct error failure;
    uint64_t id;

    if (!rpc_parse(params, error, REQUIRED("job", &id), OPTIONAL("failure", &why)) ||
        !transfer_find(id, error))
        return NULL;
    error_format(&failure, -EIO, "%.400s", why ?: "");
    /* The text goes into the log, where it must stay one line. */
    for (char *c = failure.text; *c; c++)
        *c = (unsigned char)*c < ' ' ? ' ' : *c;
    transfer_end(id, why ? &failure : NULL);
    return json_true();
}

/* The rest are for a client that has only JSON. Each call stands alone, so there is no job. */

/**
 * Create a thin volume of `size` bytes that only bdev_lvol_write can use.
 *
 * @param uuid, lvs_name: The store, by one of the two
 * @param size: Bytes
 * @returns str: the UUID
 * @python lvs_name, lvol_name, size
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_start_import)
{
    struct lvol_options options = {.flags = LVOL_IMPORTING};
    const char *uuid = NULL, *store_name = NULL;
    struct lvol_store *store;
    struct lvol *lvol;

    if (!rpc_parse(params, error, REQUIRED("lvol_name", &options.name),
                   REQUIRED("size", &options.size), OPTIONAL("uuid", &uuid),
                   OPTIONAL("lvs_name", &store_name)) ||
        !(store = find_store(uuid, store_name, error)) ||
        lvol_create(store, &options, &lvol, error) < 0)
        return NULL;
    return json_string(lvol->bdev.name);
}

static struct lvol *find_import(const char *name, struct error *error)
{
    struct lvol *lvol = find_volume(name, error);

    if (!lvol || (lvol->record.flags & LVOL_IMPORTING && !transfer_has(&lvol->bdev) &&
                  uuid_is_null(lvol->record.image_id)))
        return lvol;
    error_format(error, -EPERM, "volume '%s' is not being imported with bdev_lvol_start_import",
                 lvol->bdev.alias);
    return NULL;
}

/** Make an imported volume durable and usable. */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, bdev_lvol_finish_import)
{
    struct lvol *lvol;
    const char *name;

    if (!rpc_parse(params, error, REQUIRED("name", &name)) || !(lvol = find_import(name, error)))
        return NULL;
    return rpc_true_unless(lvol_finish_import(lvol, error));
}

static int transfer(struct lvol *lvol, enum bdev_op op, uint64_t offset, uint64_t length,
                    void *buffer, struct error *error)
{
    int rc = bdev_io_wait(&lvol->bdev, op, 0, offset, length, buffer);

    if (rc == -ERANGE)
        return fail(error, -EINVAL, "the range must be whole blocks of %u bytes, within %lu bytes",
                    lvol->bdev.block_size, lvol->bdev.size);
    if (rc < 0)
        return fail(error, rc, "cannot %s %lu bytes at %lu of volume '%s'", bdev_op_name(op),
                    length, offset, lvol->bdev.alias);
    return 0;
}

/**
 * Write up to 4 MiB, in whole blocks, to a volume that is being imported.
 *
 * @param data: Base64
 * @python by hand
 */
RPC_METHOD_THAT(RPC_USES, bdev_lvol_write)
{
    const char *name, *text;
    struct lvol *lvol;
    uint64_t offset;
    void *buffer;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("offset", &offset),
                   REQUIRED("data", &text)) ||
        !(lvol = find_import(name, error)) || !(buffer = dma_alloc(PIECE_BYTES_MAX)))
        return NULL;

    ssize_t length = base64_decode(text, buffer, PIECE_BYTES_MAX);
    int rc = length < 0 ? fail(error, -EINVAL, "'data' must be at most 4 MiB, in base64")
                        : transfer(lvol, BDEV_WRITE, offset, length, buffer, error);
    dma_free(buffer, PIECE_BYTES_MAX);
    return rpc_true_unless(rc);
}

static json_t *encode(const void *data, size_t bytes)
{
    char *text = must_alloc(base64_length(bytes) + 1);

    base64_encode(data, bytes, text);

    json_t *string = json_stringn_nocheck(text, base64_length(bytes));
    free(text);
    return string;
}

/**
 * Read up to 4 MiB, in whole blocks, of a volume that nobody is writing.
 *
 * @returns str: base64
 * @python by hand
 */
RPC_METHOD_THAT(RPC_USES, bdev_lvol_read)
{
    uint64_t offset, length;
    struct lvol *lvol;
    const char *name;
    void *buffer;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("offset", &offset),
                   REQUIRED("length", &length)) ||
        !(lvol = find_still(name, error)))
        return NULL;
    if (length > PIECE_BYTES_MAX)
        return rpc_true_unless(fail(error, -EINVAL, "'length' must be at most 4 MiB"));
    if (!(buffer = dma_alloc(PIECE_BYTES_MAX)))
        return NULL;

    json_t *result = transfer(lvol, BDEV_READ, offset, length, buffer, error) < 0
                         ? NULL
                         : encode(buffer, length);
    dma_free(buffer, PIECE_BYTES_MAX);
    return result;
}

/* Moves `offset` past holes, and describes all that follows and is alike. Its length may be 0. */
static int next_extent(struct bdev *bdev, uint64_t *offset, struct bdev_extent *found)
{
    CONTROL_UNLOCKED("its store");
    struct bdev_extent next;

    for (*found = (struct bdev_extent){0}; *offset + found->length < bdev->size;) {
        uint64_t at = *offset + found->length;
        int rc = bdev_extent(bdev, NULL, at, bdev->size - at, &next);

        if (rc < 0 || (found->length && next.flags != found->flags))
            return rc;
        if (next.flags & BDEV_EXTENT_ZEROS)
            *offset += next.length;
        else
            *found = (struct bdev_extent){found->length + next.length, next.flags};
    }
    return 0;
}

/**
 * List the next stretches that are not holes. The list is empty at the end.
 *
 * @returns list[Extent]: up to 4,096 of offset, length, in_doubt; none at the end
 * @python name, offset=0
 */
RPC_METHOD_THAT(RPC_USES, bdev_lvol_get_extents)
{
    enum {
        EXTENTS_MAX = 4096
    };
    struct bdev_extent extent;
    uint64_t offset = 0;
    struct lvol *lvol;
    const char *name;
    int rc = 0;

    if (!rpc_parse(params, error, REQUIRED("name", &name), OPTIONAL("offset", &offset)) ||
        !(lvol = find_still(name, error)))
        return NULL;

    json_t *list = json_array();
    for (uint64_t at = align_down(offset, lvol->bdev.block_size);
         json_array_size(list) < EXTENTS_MAX &&
         (rc = next_extent(&lvol->bdev, &at, &extent)) == 0 && extent.length;
         at += extent.length)
        json_array_append_new(list, json_pack("{sI sI sb}", "offset", (json_int_t)MAX(at, offset),
                                              "length",
                                              (json_int_t)(at + extent.length - MAX(at, offset)),
                                              "in_doubt", !!(extent.flags & BDEV_EXTENT_LOST)));
    if (rc == 0)
        return list;
    json_decref(list);
    return rpc_true_unless(fail(error, rc, "cannot tell what volume '%s' holds", lvol->bdev.alias));
}
