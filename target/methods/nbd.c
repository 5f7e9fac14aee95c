/* Methods for NBD exports, and SPDK's for the kernel's NBD devices. Neither kind is saved. */
#include <string.h>

#include "target/methods/kinds.h"
#include "target/nbd/kernel.h"
#include "target/objects/guard.h"

/** @section NBD exports (nbd.md) */

static json_t *describe_export(const struct nbd_export *export)
{
    const struct nbd_export_options *options = &export->options;

    return json_pack("{ss ss sI sb ss? si}", "socket", export->socket, "bdev_name",
                     nbd_shown_name(options->bdev), "size", (json_int_t)options->bdev->size,
                     "writable", options->writable, "since", nbd_shown_name(options->since),
                     "connections", load_relaxed(&export->connection_count));
}

/**
 * Serve a bdev on a new socket. Clients can ask what changed `since` a snapshot.
 *
 * @param socket (absolute path)
 * @returns Export: the export
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, nbd_export_create)
{
    struct nbd_export_options options = {0};
    const char *name, *since = NULL;
    struct nbd_export *export;

    if (!rpc_parse(params, error, REQUIRED("bdev_name", &name), REQUIRED("socket", &options.socket),
                   OPTIONAL("writable", &options.writable), OPTIONAL("since", &since),
                   ACCESS_PARAMS(options.access)) ||
        !(options.bdev = bdev_find(name, error)) ||
        (since && !(options.since = bdev_find(since, error))) ||
        (options.writable && check_not_recorded_store(options.bdev, error) < 0) ||
        nbd_export_create(&options, &export, error) < 0)
        return NULL;
    return describe_export(export);
}

/**
 * Hang up on an export's clients. Once this returns, they can write nothing more.
 *
 * @param socket (absolute path)
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, nbd_export_delete)
{
    struct nbd_export *export;
    const char *socket;

    if (!rpc_parse(params, error, REQUIRED("socket", &socket)))
        return NULL;
    if (!(export = nbd_export_at(socket)))
        return rpc_true_unless(fail_for(error, -ENODEV, "not_found", "export", socket,
                                        "no export has the socket '%.200s'; nbd_get_exports lists "
                                        "them",
                                        socket));
    /* Its clients lose it at once, even if the rest must wait for another call on the bdev. */
    nbd_export_revoke(export);
    if (bdev_claim(export->options.bdev, error) < 0)
        return NULL;
    nbd_export_delete(export);
    return json_true();
}

/**
 * List the exports that have a socket.
 *
 * @returns list[Export]: a list of socket, bdev_name, size, writable, since, connections
 */
RPC_METHOD(nbd_get_exports)
{
    const struct nbd_export *export;

    if (!rpc_parse(params, error))
        return NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (export, &nbd_exports, link)
        if (export->socket[0])
            json_array_append_new(list, describe_export(export));
    return list;
}

/**
 * Show a bdev as a device of the kernel, such as /dev/nbd0.
 *
 * @param nbd_device: By default the first that is free
 * @returns str: its path, such as `/dev/nbd0`
 * @python bdev_name, nbd_device
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, nbd_start_disk)
{
    const char *name, *path = NULL;
    struct nbd_export *export;
    struct bdev *bdev;

    if (!rpc_parse(params, error, REQUIRED("bdev_name", &name), OPTIONAL("nbd_device", &path)) ||
        !(bdev = bdev_find(name, error)) || check_not_recorded_store(bdev, error) < 0 ||
        nbd_device_start(bdev, path, &export, error) < 0)
        return NULL;
    return json_string(nbd_device_path(export));
}

static struct nbd_export *find_device(const char *path, struct error *error)
{
    struct nbd_export *export;

    TAILQ_FOREACH (export, &nbd_exports, link)
        if (nbd_device_path(export) && strcmp(nbd_device_path(export), path) == 0)
            return export;
    fail_for(error, -ENODEV, "not_found", "export", path,
             "the daemon does not serve '%.100s'; nbd_get_disks lists those that it does", path);
    return NULL;
}

/**
 * Write what the kernel has cached for a device, and disconnect it.
 *
 * @returns None: true, once the kernel has written what it had cached
 */
RPC_METHOD_THAT(RPC_CHANGES_STORAGE, nbd_stop_disk)
{
    struct nbd_export *export;
    const char *path;

    if (!rpc_parse(params, error, REQUIRED("nbd_device", &path)) ||
        !(export = find_device(path, error)) || bdev_claim(export->options.bdev, error) < 0)
        return NULL;
    nbd_device_stop(export);
    return json_true();
}

/**
 * List the kernel's devices that the daemon serves.
 *
 * @returns list[NbdDevice]: a list of nbd_device, bdev_name
 * @python nbd_device
 */
RPC_METHOD(nbd_get_disks)
{
    const struct nbd_export *export, *only = NULL;
    const char *path = NULL;

    if (!rpc_parse(params, error, OPTIONAL("nbd_device", &path)) ||
        (path && !(only = find_device(path, error))))
        return NULL;

    json_t *list = json_array();
    TAILQ_FOREACH (export, &nbd_exports, link)
        if (nbd_device_path(export) && (!only || export == only))
            json_array_append_new(list, json_pack("{ss ss}", "nbd_device", nbd_device_path(export),
                                                  "bdev_name", export->options.bdev->name));
    return list;
}
