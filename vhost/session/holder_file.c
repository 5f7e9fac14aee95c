#include "vhost/session/holder_file.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/draft.h"
#include "base/host_id.h"

static bool has_old_drafts = true;

static struct hold *parse(char *line)
{
    struct hold hold = {0};
    char *rest = line;

    hold.process.pid = (pid_t)strtol(rest, &rest, 10);
    hold.process.start_time = strtoull(rest, &rest, 10);
    hold.writes = strtol(rest, &rest, 10);
    if (hold.process.pid <= 0 || strlen(rest) <= UUID_STR_LEN + 1 ||
        uuid_parse_range(rest + 1, rest + UUID_STR_LEN, hold.disk) < 0)
        return NULL;
    rest += UUID_STR_LEN + 1;
    snprintf(hold.name, sizeof(hold.name), "%.*s", (int)strcspn(rest, "\n"), rest);
    return memcpy(must_alloc(sizeof(hold)), &hold, sizeof(hold));
}

int holder_file_read(const char *folder, struct hold_list *holds, struct error *error)
{
    char path[PATH_MAX], line[NAME_BYTES + 128];

    if (!*boot_id())
        return fail(error, -ENOENT, "cannot read the host's boot id in /proc");
    snprintf(path, sizeof(path), "%s/holders", folder);

    FILE *file = fopen(path, "re");
    if (!file)
        return errno == ENOENT ? 0 : fail(error, last_errno(), "cannot read '%.400s'", path);

    bool is_current =
        fgets(line, sizeof(line), file) && strncmp(line, boot_id(), strlen(boot_id())) == 0;
    while (is_current && fgets(line, sizeof(line), file)) {
        struct hold *hold = parse(line);

        if (hold)
            TAILQ_INSERT_TAIL(holds, hold, link);
    }
    fclose(file);
    return 0;
}

char *holder_file_format(const struct hold_list *holds)
{
    const struct hold *hold;
    char *text, uuid[UUID_STR_LEN];
    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);

    ASSERT(stream);
    fprintf(stream, "%s\n", boot_id());
    TAILQ_FOREACH (hold, holds, link) {
        uuid_unparse(hold->disk, uuid);
        if (hold->process.pid)
            fprintf(stream, "%d %lu %d %s %s\n", hold->process.pid, hold->process.start_time,
                    hold->writes, uuid, hold->name);
    }
    ASSERT(fclose(stream) == 0);
    return text;
}

int holder_file_write(const char *folder, const char *text)
{
    char path[PATH_MAX], draft[PATH_MAX];

    snprintf(path, sizeof(path), "%s/holders", folder);
    snprintf(draft, sizeof(draft), "%s/holders%s", folder, draft_ending());

    int rc = has_old_drafts ? drafts_remove(folder, "holders") : 0;
    if (rc < 0)
        return rc;
    has_old_drafts = false;

    FILE *file = fopen(draft, "we");
    if (!file)
        return last_errno();

    bool is_written = fputs(text, file) >= 0;
    rc = fclose(file) == 0 && is_written && rename(draft, path) == 0 ? 0 : last_errno();
    if (rc < 0)
        remove(draft);
    return rc;
}
