#include "target/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "target/objects/restore.h"
#include "target/rpc/call.h"
#include "target/rpc/scanner.h"
#include "target/spdk/adapter.h"

struct config {
    char *path;
    char *text; /* kept, to find lines in */
    json_t *root;
    bool from_spdk;
    const char *left_out; /* a prefix of methods, or NULL */
};

/* Where the nth member of the object or array at or after `text` starts. */
static const char *find_member(const char *text, size_t n)
{
    struct scanner scanner = {0};

    for (;; text++) {
        bool bare = scanner_step(&scanner, *text);

        if (bare && scanner.depth == 1 && strchr("{[,", *text) && n-- == 0)
            return text + 1 + strspn(text + 1, " \t\r\n");
    }
}

/* jansson keeps no positions, but it keeps members in order, so the text can be walked in step. */
static const char *locate(json_t *value, json_t *target, const char *text)
{
    size_t index = 0;
    const char *key;
    json_t *member;

    if (value == target)
        return text ?: "";
    if (json_is_array(value)) {
        json_array_foreach (value, index, member)
            if (locate(member, target, NULL))
                return text ? locate(member, target, find_member(text, index)) : "";
    } else {
        json_object_foreach (value, key, member) {
            if (locate(member, target, NULL))
                return text ? locate(member, target, find_member(text, index)) : "";
            index++;
        }
    }
    return NULL;
}

static unsigned line_at(const struct config *config, const char *place)
{
    unsigned line = 1;

    for (const char *c = config->text; c < place; c++)
        line += *c == '\n';
    return line;
}

/* Puts the place of an object or array in front of the error. */
static int fail_at(const struct config *config, json_t *value, struct error *error)
{
    const char *start = config->text + strspn(config->text, " \t\r\n");

    return fail(error, error->code, "%s: line %u: %s", config->path,
                line_at(config, locate(config->root, value, start)), error->text);
}

static int bad_shape(const struct config *config, json_t *value, const char *expected,
                     struct error *error)
{
    error_format(error, -EINVAL, "expected %s", expected);
    return fail_at(config, value, error);
}

/* With `apply` false, only checks. A list in place of a call is one of SPDK's batches. */
static int walk_calls(struct config *config, json_t *calls, bool apply, struct error *error)
{
    char text[sizeof(error->text) + 64];
    json_t *call;
    size_t index;

    json_array_foreach (calls, index, call) {
        json_t *params = NULL;
        const char *method;

        if (json_is_array(call)) {
            if (walk_calls(config, call, apply, error) < 0)
                return error->code;
            continue;
        }
        if (!json_is_object(call))
            return bad_shape(config, calls, "a list of {\"method\": ..., \"params\": ...}", error);
        if (!rpc_parse(call, error, REQUIRED("method", &method), OPTIONAL("params", &params)))
            return fail_at(config, call, error);
        if (!apply) {
            spdk_adapt_call(method, params, &config->from_spdk);
            objects_foresee(method, params);
            continue;
        }
        if (config->left_out && strncmp(method, config->left_out, strlen(config->left_out)) == 0)
            continue;

        json_t *result = call_for_config(method, params, error);
        if (!result) {
            error_format(error, -EINVAL, "%.100s: %s", method,
                         rpc_error_text(error, text, sizeof(text)));
            fail_at(config, call, error);
            if (!spdk_forgives(error))
                return error->code;
        }
        json_decref(result);
    }
    return 0;
}

static int walk(struct config *config, bool apply, struct error *error)
{
    json_t *subsystems = NULL, *subsystem;
    size_t index;

    if (!json_is_object(config->root))
        return bad_shape(config, config->root, "{\"subsystems\": [...]}", error);
    if (!rpc_parse(config->root, error, REQUIRED("subsystems", &subsystems)))
        return fail_at(config, config->root, error);
    if (!json_is_array(subsystems))
        return bad_shape(config, config->root, "\"subsystems\" to be a list", error);

    json_array_foreach (subsystems, index, subsystem) {
        json_t *calls = NULL;
        const char *name;

        if (!json_is_object(subsystem))
            return bad_shape(config, subsystems,
                             "a list of {\"subsystem\": ..., \"config\": [...]}", error);
        if (!rpc_parse(subsystem, error, REQUIRED("subsystem", &name), OPTIONAL("config", &calls)))
            return fail_at(config, subsystem, error);
        if (calls && !json_is_array(calls))
            return bad_shape(config, subsystem, "\"config\" to be a list", error);
        if (walk_calls(config, calls, apply, error) < 0)
            return error->code;
    }
    return 0;
}

static int read_text(struct config *config, size_t *bytes, struct error *error)
{
    FILE *file = fopen(config->path, "re");

    if (!file)
        return fail(error, last_errno(), "cannot open the configuration file '%s'", config->path);
    config->text = pages_alloc(JSON_TEXT_BYTES_MAX + 2);
    ASSERT(config->text);
    *bytes = fread(config->text, 1, JSON_TEXT_BYTES_MAX + 1, file);
    int rc = ferror(file) ? fail(error, last_errno(), "cannot read '%s'", config->path) : 0;
    fclose(file);
    if (*bytes > JSON_TEXT_BYTES_MAX)
        return fail(error, -EINVAL, "%s is larger than the limit of 16 MiB", config->path);
    return rc;
}

static void blank(char *start, const char *end)
{
    for (; start < end; start++)
        if (*start != '\n')
            *start = ' ';
}

/* Blanks a byte-order mark, and comments, which SPDK allows. Lines stay where they are. */
static int tidy(struct config *config, struct error *error)
{
    struct scanner scanner = {0};
    char *text = config->text, *end;

    if (strncmp(text, "\xff\xfe", 2) == 0 || strncmp(text, "\xfe\xff", 2) == 0)
        return fail(error, -EINVAL, "%s: line 1: the file is UTF-16; save it as UTF-8",
                    config->path);
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0)
        blank(text, text + 3);
    for (; *text; text++) {
        if (!scanner_step(&scanner, *text))
            continue;
        if (scanner.depth > JSON_DEPTH_MAX)
            return fail(error, -EINVAL, "%s: line %u: nested too deep: the limit is %d",
                        config->path, line_at(config, text), JSON_DEPTH_MAX);
        if (text[0] == '/' && text[1] == '/') {
            blank(text, strchrnul(text, '\n'));
        } else if (text[0] == '/' && text[1] == '*') {
            if (!(end = strstr(text + 2, "*/")))
                return fail(error, -EINVAL, "%s: line %u: a comment is not closed", config->path,
                            line_at(config, text));
            blank(text, end + 2);
        }
    }
    return 0;
}

static int parse(struct config *config, struct error *error)
{
    json_error_t fault;
    size_t bytes = 0;
    int rc;

    if ((rc = read_text(config, &bytes, error)) < 0 || (rc = tidy(config, error)) < 0)
        return rc;
    config->root = json_loadb(config->text, bytes, JSON_REJECT_DUPLICATES, &fault);
    if (!config->root)
        return fail(error, -EINVAL, "%s: line %d, column %d: %s", config->path, fault.line,
                    fault.column, fault.text);
    return walk(config, false, error);
}

struct config *config_read(const char *path, struct error *error)
{
    struct config *config = must_alloc(sizeof(*config));

    config->path = must_strdup(path);
    if (parse(config, error) == 0)
        return config;
    config_free(config);
    return NULL;
}

void config_leave_out(struct config *config, const char *prefix)
{
    config->left_out = prefix;
}

int config_apply(struct config *config, struct error *error)
{
    return walk(config, true, error);
}

void config_free(struct config *config)
{
    if (!config)
        return;
    records_clear(RECORD_FORESEEN);
    json_decref(config->root);
    pages_free(config->text, JSON_TEXT_BYTES_MAX + 2);
    free(config->path);
    free(config);
}
