/* What the methods for NVMe drives do on NVMe/TCP. */
#include <string.h>

#include "base/control.h"
#include "target/methods/bdev_nvme.h"
#include "target/methods/kinds.h"
#include "target/rpc/wait.h"

struct tcp_defaults tcp_defaults = {NVME_TCP_KEEP_ALIVE_MS_DEFAULT};

static int parse_retry_policy(struct tcp_timeouts given, struct nvme_tcp_retry_policy *retry,
                              struct error *error)
{
    *retry = (struct nvme_tcp_retry_policy){given.fail_s, MAX(given.loss_s, 0), given.delay_s ?: 1};
    if (given.loss_s < -1)
        return fail(error, -EINVAL, "'ctrlr_loss_timeout_sec' must be seconds, or -1 for ever");
    if (retry->remove_s && MAX(retry->fail_s, retry->delay_s) > retry->remove_s)
        return fail(error, -EINVAL,
                    "'reconnect_delay_sec' and 'fast_io_fail_timeout_sec' cannot be more than "
                    "'ctrlr_loss_timeout_sec'");
    if (retry->fail_s && retry->delay_s > retry->fail_s)
        return fail(error, -EINVAL,
                    "'reconnect_delay_sec' cannot be more than 'fast_io_fail_timeout_sec'");
    return 0;
}

int parse_tcp_settings(const struct tcp_params *params, struct nvme_tcp_settings *settings,
                       struct error *error)
{
    struct nvme_tcp_terms *terms = &settings->terms;

    *terms = (struct nvme_tcp_terms){.header_digest = params->hdgst,
                                     .data_digest = params->ddgst,
                                     .keep_alive_ms = tcp_defaults.keep_alive_ms};
    if (!params->hostnqn || !*params->hostnqn)
        nvme_default_host_nqn(terms->host_nqn);
    else if (nvme_nqn_parse("hostnqn", params->hostnqn, terms->host_nqn, error) < 0)
        return error->code;
    return parse_retry_policy(params->timeouts, &settings->retry, error);
}

int parse_tcp_path(const struct tcp_params *params, const char *default_port,
                   struct nvme_tcp_path *path, struct error *error)
{
    return nvme_tcp_path_parse(params->adrfam, params->traddr, params->trsvcid ?: default_port,
                               params->hostaddr, path, error);
}

static int parse_paths(const struct tcp_params *params, struct nvme_tcp_attachment *attachment,
                       struct error *error)
{
    struct nvme_tcp_path *paths = attachment->paths;
    json_t *others = params->other_paths, *other;
    size_t index;

    if (others && (!json_is_array(others) || json_array_size(others) >= NVME_TCP_PATHS_MAX))
        return fail(error, -EINVAL, "'other_paths' must be a list of at most %d objects",
                    NVME_TCP_PATHS_MAX - 1);
    if (parse_tcp_path(params, NVME_TCP_PORT, paths, error) < 0)
        return error->code;
    attachment->path_count = 1 + json_array_size(others);
    json_array_foreach (others, index, other) {
        struct tcp_params its = {0};

        if (!json_is_object(other))
            return fail(error, -EINVAL, "each of 'other_paths' must be an object with 'traddr'");
        if (!rpc_parse(other, error, REQUIRED("traddr", &its.traddr), TCP_PATH_PARAMS(its)) ||
            parse_tcp_path(&its, NVME_TCP_PORT, &paths[index + 1], error) < 0)
            return error->code;
        for (size_t earlier = 0; earlier <= index; earlier++)
            if (nvme_tcp_path_equals(&paths[earlier], &paths[index + 1]))
                return fail(error, -EINVAL, "the path to %s is given twice", paths[earlier].title);
    }
    return 0;
}

bool tcp_gives_up(void *unused)
{
    return rpc_waits_have_ended();
}

static int add_path(struct nvme_drive *drive, const struct tcp_params *params,
                    const struct nvme_tcp_attachment *attachment, struct error *error)
{
    const struct nvme_tcp_terms *wanted = &attachment->settings.terms;
    const struct nvme_tcp_terms *terms = &drive->tcp->settings.terms;
    struct nvme_tcp_status status;

    nvme_tcp_controller_status(drive->tcp, &status);
    if (nvme_tcp_status_find(&status, attachment->paths) >= 0 || params->other_paths ||
        strcmp(params->multipath, "disable") == 0)
        return fail(error, -EEXIST, "there is already an NVMe controller '%s'%s", drive->name,
                    params->other_paths                         ? "; add one path at a time"
                    : strcmp(params->multipath, "disable") == 0 ? ", and 'multipath' is disable"
                                                                : " with that path");
    if (strcmp(wanted->subsystem_nqn, terms->subsystem_nqn) != 0)
        return fail(error, -EINVAL, "NVMe controller '%s' is subsystem %s; choose another name",
                    drive->name, terms->subsystem_nqn);
    if (params->hostnqn && strcmp(wanted->host_nqn, terms->host_nqn) != 0)
        return fail(error, -EINVAL, "all paths of NVMe controller '%s' have the hostnqn %s",
                    drive->name, terms->host_nqn);
    if (wanted->header_digest > terms->header_digest || wanted->data_digest > terms->data_digest)
        return fail(error, -EINVAL,
                    "all paths of NVMe controller '%s' have the digests of its first", drive->name);
    if (status.path_count == NVME_TCP_PATHS_MAX)
        return fail_for(error, -ENOSPC, "limit", NULL, "", "the limit is %d paths",
                        NVME_TCP_PATHS_MAX);

    CONTROL_UNLOCKED("its NVMe/TCP target");
    return nvme_tcp_controller_add_path(drive->tcp, attachment->paths,
                                        (struct nvme_tcp_waiter){tcp_gives_up}, error);
}

int attach_tcp(const char *name, const struct tcp_params *params,
               const struct drive_identity *expected, struct nvme_drive **attached,
               struct error *error)
{
    struct nvme_tcp_attachment attachment = {name, .expected = expected,
                                             .gives_up = rpc_waits_have_ended,
                                             .appeared = announce_namespace};
    char *nqn = attachment.settings.terms.subsystem_nqn;
    int rc;

    if ((rc = parse_tcp_settings(params, &attachment.settings, error)) < 0 ||
        (rc = nvme_nqn_parse("subnqn", params->subnqn ?: "", nqn, error)) < 0 ||
        (rc = parse_paths(params, &attachment, error)) < 0)
        return rc;
    if (strcmp(nqn, NVME_DISCOVERY_NQN) == 0)
        return fail(error, -EINVAL, "that subsystem has no namespaces; bdev_nvme_discover asks it");
    if (params->hostsvcid && *params->hostsvcid && strcmp(params->hostsvcid, "0") != 0)
        return fail(error, -EINVAL, "'hostsvcid' is not supported: each queue needs its own port");
    if (strcmp(params->multipath, "failover") != 0 && strcmp(params->multipath, "multipath") != 0 &&
        strcmp(params->multipath, "disable") != 0)
        return fail(error, -EINVAL, "'multipath' must be failover, multipath or disable");
    if ((*attached = nvme_drive_find(name, error)) && (*attached)->tcp)
        return add_path(*attached, params, &attachment, error);

    rc = nvme_tcp_drive_attach(&attachment, attached, error);
    /* That code keeps a SCSI controller from starting without the LUN, as for a slow device. */
    if (restoring_state && (rc == -ECONNREFUSED || rc == -ECONNRESET || rc == -EHOSTUNREACH ||
                            rc == -ENETUNREACH || rc == -EADDRNOTAVAIL || rc == -ENODEV))
        rc = error->code = -ETIMEDOUT;
    return rc;
}

int find_tcp_path(const struct nvme_drive *drive, const struct tcp_params *params,
                  unsigned *path_count, struct error *error)
{
    struct nvme_tcp_status status;
    struct nvme_tcp_path wanted;
    int found = -1;

    nvme_tcp_controller_status(drive->tcp, &status);
    *path_count = params->traddr ? status.path_count : 1;
    if (params->subnqn && *params->subnqn && strcmp(params->subnqn, drive->title) != 0)
        return fail(error, -ENODEV, "NVMe controller '%s' is subsystem %s", drive->name,
                    drive->title);
    if (!params->traddr)
        return params->trsvcid || params->hostaddr
                   ? fail(error, -EINVAL, "to remove one path, give its 'traddr' too")
                   : 0;
    if (parse_tcp_path(params, NVME_TCP_PORT, &wanted, error) < 0)
        return error->code;
    for (unsigned i = 0; i < status.path_count; i++) {
        const struct nvme_tcp_path *path = &status.paths[i];

        if (strcmp(path->host, wanted.host) != 0 ||
            (params->trsvcid && strcmp(path->port, wanted.port) != 0) ||
            (params->hostaddr && strcmp(path->source_host, wanted.source_host) != 0))
            continue;
        if (found >= 0)
            return fail(
                error, -EINVAL,
                "NVMe controller '%s' has several paths to %s; give 'trsvcid' or 'hostaddr'",
                drive->name, wanted.host);
        found = i;
    }
    return found >= 0 ? found
                      : fail(error, -ENODEV,
                             "NVMe controller '%s' has no such path; bdev_nvme_get_controllers "
                             "lists them",
                             drive->name);
}

static json_t *path_params(const struct nvme_tcp_path *path)
{
    return json_pack("{ss ss ss ss*}", "adrfam", nvme_tcp_path_family(path), "traddr", path->host,
                     "trsvcid", path->port, "hostaddr",
                     *path->source_host ? path->source_host : NULL);
}

json_t *describe_tcp_path(const struct nvme_tcp_path *path, const char *nqn)
{
    json_t *trid = json_pack("{ss ss}", "trtype", "TCP", "subnqn", nqn);

    json_object_update_new(trid, path_params(path));
    return trid;
}

json_t *describe_tcp_address(const struct nvme_drive *drive)
{
    struct nvme_tcp_status status;

    nvme_tcp_controller_status(drive->tcp, &status);
    return describe_tcp_path(&status.active, drive->title);
}

static json_t *settings_params(const struct nvme_tcp_settings *settings)
{
    const struct nvme_tcp_retry_policy *retry = &settings->retry;

    return json_pack("{sb sb sI sI sI}", "hdgst", settings->terms.header_digest, "ddgst",
                     settings->terms.data_digest, "ctrlr_loss_timeout_sec",
                     (json_int_t)retry->remove_s ?: -1, "reconnect_delay_sec",
                     (json_int_t)retry->delay_s, "fast_io_fail_timeout_sec",
                     (json_int_t)retry->fail_s);
}

json_t *describe_tcp_drive(const struct nvme_drive *drive)
{
    struct nvme_tcp_controller *controller = drive->tcp;
    const struct nvme_tcp_terms *terms = &controller->settings.terms;
    enum nvme_tcp_state state = load_acquire(&controller->state);
    json_t *others = json_array(), *result = settings_params(&controller->settings);
    struct nvme_tcp_status status;

    nvme_tcp_controller_status(controller, &status);
    for (const struct nvme_tcp_path *path = status.paths; path < status.paths + status.path_count;
         path++)
        if (!nvme_tcp_path_equals(path, &status.active))
            json_array_append_new(others, describe_tcp_path(path, drive->title));
    json_object_update_new(
        result,
        json_pack("{s[{ss so so si s{ss ss}}] ss? si sI sI si si sI si sI}", "ctrlrs", "state",
                  nvme_tcp_state_name(state), "trid",
                  describe_tcp_path(&status.active, drive->title), "alternate_trids", others,
                  "cntlid", status.controller_id, "host", "nqn", terms->host_nqn, "addr",
                  status.active.source_host, "failure",
                  status.failure.code ? status.failure.text : NULL, "queue_depth", status.depth,
                  "max_transfer_bytes",
                  (json_int_t)MIN(drive->identity->max_transfer_bytes, NVME_TCP_TRANSFER_BYTES_MAX),
                  "in_capsule_bytes", (json_int_t)status.capsule_bytes, "keep_alive_timeout_ms",
                  terms->keep_alive_ms, "settle_ms", status.settle_ms, "timeouts",
                  (json_int_t)load_relaxed(&controller->timeouts), "aborts", 0, "resets",
                  (json_int_t)load_relaxed(&controller->reconnections)));
    return result;
}

json_t *tcp_drive_params(const struct nvme_drive *drive)
{
    struct nvme_tcp_status status;

    nvme_tcp_controller_status(drive->tcp, &status);

    json_t *params = describe_tcp_path(status.paths, drive->title), *others = json_array();
    json_object_set_new(params, "name", json_string(drive->name));
    json_object_set_new(params, "hostnqn", json_string(drive->tcp->settings.terms.host_nqn));
    json_object_update_new(params, settings_params(&drive->tcp->settings));
    for (unsigned i = 1; i < status.path_count; i++)
        json_array_append_new(others, path_params(&status.paths[i]));
    if (status.path_count > 1)
        json_object_set(params, "other_paths", others);
    json_decref(others);
    return params;
}
