#include "target/usage/account.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/draft.h"
#include "base/log.h"
#include "target/methods/labels.h"

#define FILE_NAME "usage"
#define VERSION 1

static json_int_t as_json(uint64_t count)
{
    return (json_int_t)(count & INT64_MAX);
}

json_t *account_describe(const struct account *account, const struct balance *balance)
{
    const struct traffic *traffic = &balance->traffic;

    return json_pack("{ss ss so sI so? sI sI sI sI}", "id", account->id, "ctrlr", account->name,
                     "labels", labels_to_json(&account->labels), "opened", as_json(account->opened),
                     "closed", balance->closed ? json_integer(as_json(balance->closed)) : NULL,
                     "reads", as_json(traffic->requests[0]), "writes",
                     as_json(traffic->requests[1]), "bytes_read", as_json(traffic->bytes[0]),
                     "bytes_written", as_json(traffic->bytes[1]));
}

json_t *account_to_file(const struct account *account, const struct balance *balance)
{
    json_t *entry = account_describe(account, balance);
    char disk[UUID_STR_LEN];

    uuid_unparse_lower(account->disk, disk);
    json_object_set_new(entry, "disk", json_string(disk));
    return entry;
}

static bool parse(json_t *entry, struct account *account)
{
    json_int_t opened, reads, writes, bytes_read, bytes_written;
    const char *id, *name, *disk;
    json_t *labels, *closed;
    struct error error;

    if (json_unpack(entry, "{ss ss ss so sI so sI sI sI sI}", "id", &id, "ctrlr", &name, "disk",
                    &disk, "labels", &labels, "opened", &opened, "closed", &closed, "reads", &reads,
                    "writes", &writes, "bytes_read", &bytes_read, "bytes_written",
                    &bytes_written) < 0 ||
        (opened | reads | writes | bytes_read | bytes_written | json_integer_value(closed)) < 0 ||
        uuid_parse(id, (uuid_t){0}) < 0 || uuid_parse(disk, account->disk) < 0 ||
        name_check("controller", name, &error) < 0 ||
        !parse_labels(labels, &account->labels, &error))
        return false;
    snprintf(account->id, sizeof(account->id), "%s", id);
    snprintf(account->name, sizeof(account->name), "%s", name);
    account->opened = opened;
    account->now = account->saving = account->saved = (struct balance){
        {{reads, writes}, {bytes_read, bytes_written}}, json_integer_value(closed)};
    return true;
}

/* Returns whether all of it made sense. Those accounts that did are appended in any case. */
static bool parse_all(json_t *root, struct account_list *accounts)
{
    json_t *list = json_object_get(root, "accounts"), *entry;
    bool is_whole = json_is_array(list);
    size_t index;

    if (json_integer_value(json_object_get(root, "version")) != VERSION)
        return false;
    json_array_foreach (list, index, entry) {
        struct account *account = must_alloc(sizeof(*account));

        if (parse(entry, account)) {
            TAILQ_INSERT_TAIL(accounts, account, link);
        } else {
            free(account);
            is_whole = false;
        }
    }
    return is_whole;
}

int accounts_read(const char *folder, struct account_list *accounts, struct error *error)
{
    char path[PATH_MAX], aside[PATH_MAX];

    snprintf(path, sizeof(path), "%s/" FILE_NAME, folder);

    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? 0 : fail(error, last_errno(), "cannot read '%.400s'", path);

    json_t *root = json_loadf(file, 0, NULL);
    bool is_whole = parse_all(root, accounts);
    fclose(file);
    json_decref(root);
    if (is_whole)
        return 0;
    snprintf(aside, sizeof(aside), "%s/" FILE_NAME ".damaged.%ld", folder, (long)time(NULL));
    if (link(path, aside) < 0 && errno != EEXIST)
        log_error("'%s' is damaged, and no copy can be kept: %s", path, strerror(errno));
    else
        log_error("'%s' is damaged, and is kept as '%s'; what cannot be read counts from 0 again",
                  path, aside);
    return 0;
}

static int write_draft(const char *path, json_t *list)
{
    FILE *file = fopen(path, "we");

    if (!file)
        return last_errno();

    json_t *root = json_pack("{si sO}", "version", VERSION, "accounts", list);
    int rc =
        json_dumpf(root, file, JSON_COMPACT) < 0 || fflush(file) != 0 || fsync(fileno(file)) < 0
            ? last_errno()
            : 0;
    json_decref(root);
    fclose(file);
    return rc;
}

int accounts_write(const char *folder, json_t *list)
{
    static bool has_old_drafts = true;
    char path[PATH_MAX], draft[PATH_MAX];
    int rc = has_old_drafts ? drafts_remove(folder, FILE_NAME) : 0;

    if (rc < 0)
        return rc;
    has_old_drafts = false;
    snprintf(path, sizeof(path), "%s/" FILE_NAME, folder);
    snprintf(draft, sizeof(draft), "%s/" FILE_NAME "%s", folder, draft_ending());
    if ((rc = write_draft(draft, list)) < 0 || rename(draft, path) < 0) {
        rc = rc ?: last_errno();
        remove(draft);
        return rc;
    }

    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    rc = fd < 0 || fsync(fd) < 0 ? last_errno() : 0;
    close_fd(&fd);
    return rc;
}
