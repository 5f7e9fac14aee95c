/* A saved state, read and replayed. An input that starts with '{' is given a correct first line. */
#include <stdio.h>
#include <string.h>

#include "base/control.h"
#include "base/crc32c.h"
#include "target/state/file.h"
#include "target/state/missing.h"
#include "tests/fuzz/support/json.h"
#include "tests/fuzz/support/methods.h"

FUZZ_AS_JSON

static void store_file(struct input *input)
{
    static char text[64 * KIB];
    size_t bytes = MIN(input->left, sizeof(text) / 2), header = 0;

    if (bytes && input->data[0] == '{')
        header = snprintf(text, sizeof(text), "ringway-state %d %08x\n", STATE_VERSION,
                          crc32c(0, input->data, bytes));
    take_bytes(input, text + header, bytes);
    fuzz_write_file("state", text, header + bytes);
}

static unsigned count_of(json_t *call, json_t *calls)
{
    unsigned count = 0;
    json_t *other;
    size_t index;

    json_array_foreach (calls, index, other)
        count += json_equal(json_object_get(other, "params"), json_object_get(call, "params"));
    return count;
}

/* A call that fails is kept as it was. state_restore() would add a thread to retry it. */
static void replay(const char *subsystem, json_t *call)
{
    json_t *before = json_array(), *after = json_array();

    missing_save(subsystem, before);
    missing_try(subsystem, call);
    missing_save(subsystem, after);
    if (json_array_size(after) > json_array_size(before))
        CHECK(count_of(call, after) == count_of(call, before) + 1);
    json_decref(before);
    json_decref(after);
}

void fuzz_one(struct input *input)
{
    json_t *subsystems, *subsystem, *call;
    struct error error;
    size_t i, j;

    store_file(input);
    if (state_file_read(fuzz_path(""), &subsystems, &error) < 0) {
        CHECK(!subsystems && strstr(error.text, "is refused"));
        return;
    }
    CHECK(subsystems);
    control_lock();
    json_array_foreach (subsystems, i, subsystem)
        json_array_foreach (json_object_get(subsystem, "config"), j, call) {
            missing_guard(json_string_value(json_object_get(call, "method")),
                          json_object_get(call, "params"), &error);
            replay(json_string_value(json_object_get(subsystem, "subsystem")), call);
        }
    missing_retry();
    missing_clear();
    control_unlock();
    json_decref(subsystems);
    methods_finish();
}
