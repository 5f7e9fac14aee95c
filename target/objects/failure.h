/* Tells operators and callers why a record is not open. All of this runs with the control lock. */
#pragma once

#include "target/objects/record.h"

/* Keeps the error in the record. Logs it and posts an event, unless it failed so before. */
void record_note_failure(struct record *record, const struct error *error);
/* Fills in and returns the error for a call that has met a record in the middle of a try. */
int refuse_while_opening(const struct record *record, struct error *error);
