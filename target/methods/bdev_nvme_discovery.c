/* Methods that ask an NVMe/TCP discovery controller. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/control.h"
#include "nvme/tcp/discovery.h"
#include "target/methods/bdev_nvme.h"
#include "target/methods/kinds.h"
#include "target/objects/sync.h"
#include "target/rpc/wait.h"

/** @section NVMe over TCP (nvme-tcp.md) */

/* Returns as nvme_tcp_discover() does. */
static int discover(const char *type, const struct tcp_params *params,
                    struct nvme_tcp_settings *settings, struct nvme_tcp_offer **offers,
                    struct error *error)
{
    struct nvme_tcp_path path;
    int rc;

    if (strcasecmp(type, "tcp") != 0)
        return fail(error, -EINVAL, "trtype '%.40s' has no discovery here: only TCP has", type);
    if ((rc = parse_tcp_settings(params, settings, error)) < 0 ||
        (rc = parse_tcp_path(params, NVME_TCP_DISCOVERY_PORT, &path, error)) < 0 ||
        (rc = control_claim("discovery controller", path.title, error)) < 0)
        return rc;

    CONTROL_UNLOCKED("the NVMe/TCP target");
    return nvme_tcp_discover(&path, &settings->terms, (struct nvme_tcp_waiter){tcp_gives_up},
                             offers, error);
}

/**
 * List the paths to subsystems that a target offers this host.
 *
 * @param trsvcid: By default 8009
 * @returns list[dict[str, Any]]: each with trtype, adrfam, traddr, trsvcid, subnqn and needs_tls
 */
RPC_METHOD_THAT(RPC_USES, bdev_nvme_discover)
{
    struct nvme_tcp_settings settings;
    struct nvme_tcp_offer *offers;
    struct tcp_params tcp = {0};
    const char *type = "TCP";
    int count;

    if (!rpc_parse(params, error, REQUIRED("traddr", &tcp.traddr), OPTIONAL("trtype", &type),
                   TCP_PATH_PARAMS(tcp), OPTIONAL("hostnqn", &tcp.hostnqn)) ||
        (count = discover(type, &tcp, &settings, &offers, error)) < 0)
        return NULL;

    json_t *list = json_array();
    for (int i = 0; i < count; i++) {
        json_t *entry = describe_tcp_path(&offers[i].path, offers[i].nqn);

        json_object_set_new(entry, "needs_tls", json_boolean(offers[i].needs_tls));
        json_array_append_new(list, entry);
    }
    free(offers);
    return list;
}

static bool is_attached(const struct nvme_tcp_attachment *attachment)
{
    const struct nvme_drive *drive;
    struct nvme_tcp_status status;

    TAILQ_FOREACH (drive, &nvme_drives, link) {
        if (!drive->tcp || strcmp(drive->title, attachment->settings.terms.subsystem_nqn) != 0)
            continue;
        nvme_tcp_controller_status(drive->tcp, &status);
        for (unsigned i = 0; i < attachment->path_count; i++)
            if (nvme_tcp_status_find(&status, &attachment->paths[i]) >= 0)
                return true;
    }
    return false;
}

/* Takes all offers of the first one's subsystem out of the list, by blanking their NQN. */
static void gather_paths(struct nvme_tcp_offer *offers, int count,
                         struct nvme_tcp_attachment *attachment)
{
    char *nqn = attachment->settings.terms.subsystem_nqn;

    memcpy(nqn, offers->nqn, NVME_NQN_BYTES);
    attachment->path_count = 0;
    for (struct nvme_tcp_offer *offer = offers; *nqn && offer < offers + count; offer++) {
        bool is_new = !offer->needs_tls;

        if (strcmp(offer->nqn, nqn) != 0)
            continue;
        for (unsigned i = 0; i < attachment->path_count; i++)
            is_new &= !nvme_tcp_path_equals(&attachment->paths[i], &offer->path);
        if (is_new && attachment->path_count < NVME_TCP_PATHS_MAX)
            attachment->paths[attachment->path_count++] = offer->path;
        *offer->nqn = '\0';
    }
}

/* A missing drive keeps its name. */
static void choose_name(const char *prefix, char name[NAME_BYTES])
{
    unsigned number = 0;

    do
        snprintf(name, NAME_BYTES, "%.110s%u", prefix, number++);
    while (subject_find(SUBJECT_DRIVE, name) || control_is_claimed("drive", name));
}

/**
 * Attach each subsystem that a target offers and that is not attached, with all of its paths, as
 * NAME0, NAME1 and so on. They are ordinary controllers from then on: later offers are not
 * followed.
 *
 * @param trsvcid: By default 8009
 * @returns list[str]: the new bdevs' names
 * @python name, traddr, *, trtype="TCP"
 */
RPC_METHOD(bdev_nvme_start_discovery)
{
    char name[NAME_BYTES];
    struct nvme_tcp_attachment attachment = {.name = name,
                                             .expected = &(struct drive_identity){.count = 0},
                                             .gives_up = rpc_waits_have_ended,
                                             .appeared = announce_namespace};
    struct tcp_params tcp = {.timeouts = tcp_defaults.timeouts};
    struct nvme_tcp_offer *offers;
    const char *prefix, *type;
    int count, rc = 0;

    if (!rpc_parse(params, error, REQUIRED("name", &prefix), REQUIRED("trtype", &type),
                   REQUIRED("traddr", &tcp.traddr), OPTIONAL("adrfam", &tcp.adrfam),
                   OPTIONAL("trsvcid", &tcp.trsvcid), OPTIONAL("hostnqn", &tcp.hostnqn),
                   OPTIONAL("hdgst", &tcp.hdgst), OPTIONAL("ddgst", &tcp.ddgst),
                   TCP_TIMEOUT_PARAMS(tcp.timeouts), IGNORED("wait_for_attach"),
                   IGNORED("attach_timeout_ms")) ||
        name_check("NVMe controller", prefix, error) < 0 ||
        (count = discover(type, &tcp, &attachment.settings, &offers, error)) < 0)
        return NULL;

    struct nvme_drive **drives = must_alloc((count + 1) * sizeof(struct nvme_drive *));
    unsigned attached = 0;
    for (int i = 0; rc == 0 && i < count; i++) {
        gather_paths(offers + i, count - i, &attachment);
        if (!attachment.path_count || is_attached(&attachment))
            continue;
        choose_name(prefix, name);
        rc = nvme_tcp_drive_attach(&attachment, &drives[attached], error);
        attached += rc == 0;
    }

    json_t *names = rc == 0 ? json_array() : NULL;
    for (unsigned i = 0; i < attached; i++) {
        objects_touch(SUBJECT_DRIVE, drives[i]->name);
        if (names)
            append_bdev_names(drives[i], true, names);
        else
            nvme_drive_detach(drives[i]);
    }
    free(drives);
    free(offers);
    return names;
}
