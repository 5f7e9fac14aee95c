/*
 * Names the temporary files ("drafts") that are written and then renamed over a real file. A dead
 * daemon's rename can be stuck in the kernel, and go on later. So each process has names of its
 * own, and removes all other drafts before its first write: a late rename then comes before that
 * write, or fails. These calls may block.
 */
#pragma once

#define DRAFT_ENDING_BYTES 24

/* Returns what this process appends to a file's name: ".0123456789abcdef.new". */
const char *draft_ending(void);
/* Removes the drafts of the files whose names match a shell pattern. */
int drafts_remove(const char *folder, const char *pattern);
