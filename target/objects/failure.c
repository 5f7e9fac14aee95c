#include "target/objects/failure.h"

#include <string.h>

#include "base/events.h"
#include "base/log.h"
#include "target/rpc/method.h"

void record_note_failure(struct record *record, const struct error *error)
{
    bool is_news =
        record->failure.code != error->code || strcmp(record->failure.text, error->text) != 0;
    char text[sizeof(error->text) + 64];

    record->failure = *error;
    if (!is_news || record_is_dormant(record) || error_is(error, "busy"))
        return;

    const struct record *cause = record_cause(record);
    bool is_expected = error->code == -EINPROGRESS ||
                       (cause && (cause->opening || cause->failure.code == -EINPROGRESS));
    log_line(is_expected ? LOG_LEVEL_INFO : LOG_LEVEL_ERROR,
             "'%s' is missing, and will be tried again: %s: %s", record_name(record),
             record->kind->name, rpc_error_text(error, text, sizeof(text)));
    events_post("status", subject_names[record->kind->subject], record_name(record), "missing: %s",
                error->text);
}

int refuse_while_opening(const struct record *record, struct error *error)
{
    const char *subject = subject_names[record->kind->subject];

    return fail_for(error, -EBUSY, "busy", subject, record_name(record),
                    "%s '%.140s' is being opened, and its storage has not answered yet", subject,
                    record_name(record));
}
