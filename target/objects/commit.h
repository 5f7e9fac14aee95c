/* The end of a task that may have changed objects. In that task, with the control lock. */
#pragma once

#include "base/error.h"

/* Syncs and saves. If that fails, it takes the task's changes back, and says whether it could. */
int objects_commit(struct error *error);
/* Commits changes that nobody asked for. A failure to save is logged, and saving is tried again. */
void objects_commit_found(bool vanished);
