/*
 * A saved state, read and restored. An input that starts with '{' is given a correct first line of
 * version 1. In one that starts with '[', each line is given its checksum, as version 2.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/control.h"
#include "base/crc32c.h"
#include "target/objects/restore.h"
#include "target/objects/save.h"
#include "tests/fuzz/support/json.h"
#include "tests/fuzz/support/methods.h"

FUZZ_AS_JSON

static void store_file(struct input *input)
{
    const uint8_t *line = input->data, *end = line + input->left;
    int first = input->left ? line[0] : 0;
    char *text;
    size_t bytes;
    FILE *file = open_memstream(&text, &bytes);

    if (first == '{')
        fprintf(file, "ringway-state 1 %08x\n", crc32c(0, line, input->left));
    if (first != '[')
        fwrite(line, 1, input->left, file);
    for (const uint8_t *stop; first == '[' && line < end; line = stop + (stop < end)) {
        stop = memchr(line, '\n', end - line) ?: end;
        fprintf(file, line == input->data ? "ringway-state 2 %08x\n" : "%08x ",
                crc32c(0, line, stop - line));
        fwrite(line, 1, stop - line, file);
        fputc('\n', file);
    }
    fclose(file);
    fuzz_write_file("state", text, bytes);
    free(text);
}

void fuzz_one(struct input *input)
{
    static char *folder;
    const struct record *record;
    struct error error;

    folder = folder ?: must_strdup(fuzz_path(""));
    store_file(input);
    control_lock();

    int rc = state_load(folder, &error);
    CHECK(rc == 1 || strstr(error.text, "is refused"));
    /* retrier_start() would add a thread. Whatever is still missing says why. */
    restore_pass();
    restore_pass();
    missing_foreach (record)
        CHECK(record->failure.code < 0 && record->failure.text[0]);
    state_close();
    CHECK(rc < 0 || state_load(folder, &error) == 1);
    state_close();
    control_unlock();
    methods_finish();
}
