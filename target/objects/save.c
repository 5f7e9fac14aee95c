#include "target/objects/save.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/control.h"
#include "base/events.h"
#include "base/log.h"
#include "target/methods/examine.h"
#include "target/objects/journal.h"
#include "target/state_dir.h"

static const char *folder;
static bool has_file, has_appended, writing;
static bool (*is_suspended)(void);
static json_t *unwritten;     /* entries */
static uint64_t noted, saved; /* counts of entries */
static uint64_t taken;        /* by a write. If more than `saved` at the next one, that failed */
static bool has_stale_keys;   /* Ceph's, of a record that has gone */
static struct error failure;

static json_t *entry_of(const struct record *record)
{
    return json_pack("{ss sO ss*}", "kind", record->kind->name, "spec", record->spec, "store",
                     record->store[0] ? record->store : NULL);
}

static void load_entry(json_t *entry)
{
    const struct record_kind *kind = kind_named(spec_text(entry, "kind"));
    json_t *spec = json_object_get(entry, "spec");
    struct record *record = record_find(kind, spec);
    uuid_t store;

    if (json_is_true(json_object_get(entry, "gone"))) {
        if (record)
            record_free(record);
        return;
    }
    record = record ?: record_add(kind, spec, RECORD_MISSING);
    record_set_spec(record, spec);
    record->store[0] = '\0';
    if (uuid_parse(spec_text(entry, "store"), store) == 0)
        uuid_unparse_lower(store, record->store);
}

int state_load(const char *path, struct error *error)
{
    json_t *entries = NULL, *entry;
    size_t index;

    if (path && journal_read(path, &entries, error) < 0)
        return error->code;
    folder = path;
    has_file = entries;
    json_array_foreach (entries, index, entry)
        load_entry(entry);
    json_decref(entries);
    return has_file;
}

void state_note(const struct record *record, bool gone)
{
    if (!folder)
        return;

    json_t *entry = entry_of(record);
    if (gone)
        json_object_set_new(entry, "gone", json_true());
    has_stale_keys |= gone && (json_object_get(record->spec, "config") ||
                               json_object_get(record->spec, "config_param"));
    unwritten = unwritten ?: json_array();
    json_array_append_new(unwritten, entry);
    noted++;
}

void state_suspend_while(bool (*condition)(void))
{
    is_suspended = condition;
}

static bool is_off(void)
{
    return !folder || (is_suspended && is_suspended());
}

static char *dump(json_t *list)
{
    char *text = json_dumps(list, JSON_COMPACT);

    ASSERT(text);
    json_decref(list);
    return text;
}

static int write_journal(bool whole, const char *text, struct error *error)
{
    state_dir_set_writing(true);
    int rc = whole ? journal_rewrite(folder, text, error) : journal_append(folder, text, error);
    state_dir_set_writing(false);
    return rc;
}

/* Takes all that is unwritten, as a change or as part of the whole. */
static int write_out(bool whole, struct error *error)
{
    json_t *list = whole ? json_array() : json_incref(unwritten);
    const struct record *record;
    int rc;

    if (whole)
        records_foreach (record)
            json_array_append_new(list, entry_of(record));
    json_decref(unwritten);
    unwritten = NULL;
    taken = noted;
    has_stale_keys &= !whole;

    char *text = dump(list);
    {
        CONTROL_UNLOCKED("the state folder");
        rc = write_journal(whole, text, error);
    }
    free(text);
    if (rc == 0) {
        saved = taken;
        has_file = true;
        has_appended = !whole;
    }
    return rc;
}

static void begin_writing(void)
{
    control_keep("state", "folder");
    control_await_clear(&writing, "the state folder");
    writing = true;
}

static int end_writing(int rc, const struct error *error)
{
    if (rc < 0 && !failure.code) {
        log_error("%s", error->text);
        events_post("status", "daemon", "", "%s", error->text);
    } else if (rc == 0 && failure.code) {
        log_info("the state can be saved again");
        events_post("status", "daemon", "", "the state can be saved again");
    }
    failure = rc < 0 ? *error : (struct error){0};
    writing = false;
    control_note_change();
    return rc;
}

static int reserve(struct error *error)
{
    bool first = !has_file;

    CONTROL_UNLOCKED("the state folder");
    return journal_reserve(folder, first, error);
}

int state_prepare(struct error *error)
{
    int rc = 0;

    if (is_off())
        return 0;
    begin_writing();
    /* A rewrite that only tidies may fail. One that is needed makes the reservation fail too. */
    if (taken > saved)
        rc = write_out(true, error);
    else if (has_file && !unwritten && journal_wants_rewrite())
        write_out(true, error);
    /* The file may have been removed, or its changes may take the room. */
    if (rc == 0 && (rc = reserve(error)) < 0 && has_file)
        rc = write_out(true, error) ?: reserve(error);
    return end_writing(rc, error);
}

int state_save(struct error *error)
{
    uint64_t wanted = noted;
    int rc = 0;

    if (is_off() || saved >= wanted)
        return 0;
    begin_writing();
    if (saved < wanted &&
        (taken > saved || !has_file || has_stale_keys || write_out(false, error) < 0))
        rc = write_out(true, error);
    if (rc == 0)
        examine_note_saved();
    return end_writing(rc, error);
}

uint64_t state_mark(void)
{
    return noted;
}

bool state_has_reached(uint64_t mark)
{
    return saved >= mark;
}

void state_close(void)
{
    struct error error;

    if (!is_off() && (has_appended || saved < noted) && write_out(true, &error) < 0 &&
        saved < noted)
        log_error("%s; the last changes are lost", error.text);
    records_clear(RECORD_MISSING);
    records_clear(RECORD_OPEN);
    json_decref(unwritten);
    unwritten = NULL;
    noted = saved = taken = 0;
    has_appended = false;
    folder = NULL;
}

const char *state_folder(void)
{
    return folder;
}

bool state_is_behind(void)
{
    return !is_off() && saved < noted;
}

const struct error *state_failure(void)
{
    return failure.code ? &failure : NULL;
}
