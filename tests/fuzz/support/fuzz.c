#include "tests/fuzz/support/fuzz.h"

#include <ftw.h>
#include <limits.h>
#include <sanitizer/common_interface_defs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "bdev/core/qos.h"
#include "vhost/session/controller.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static char folder[PATH_MAX / 2];
static uint64_t now = NS_PER_S;

/* Standard error is closed in a run, to silence the daemon's log. The sanitizers' copy is not. */
void check_failed(const char *expression, const char *file, int line)
{
    char text[512];

    snprintf(text, sizeof(text), "SUMMARY: %s:%d: %s does not hold", file, line, expression);
    __sanitizer_report_error_summary(text);
    abort();
}

void take_bytes(struct input *input, void *to, size_t bytes)
{
    size_t there = MIN(bytes, input->left);

    memcpy(to, input->data, there);
    memset((char *)to + there, 0, bytes - there);
    input->data += there;
    input->left -= there;
}

uint64_t take_number(struct input *input, size_t bytes)
{
    uint64_t number = 0;

    take_bytes(input, &number, bytes);
    return number;
}

static uint64_t read_clock(void)
{
    return now += 10 * NS_PER_US;
}

void fuzz_turn(void)
{
    reactor_turn(reactor_self);
}

void fuzz_clear(void)
{
    struct error error;

    while (!TAILQ_EMPTY(&vhost_controllers))
        CHECK(vhost_controller_delete(TAILQ_FIRST(&vhost_controllers), true, &error) == 0);
    while (!TAILQ_EMPTY(&bdevs))
        bdev_remove(TAILQ_FIRST(&bdevs));
    qos_groups_clear();
}

const char *fuzz_path(const char *name)
{
    static char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", folder, name);
    return path;
}

const char *fuzz_write_file(const char *name, const void *data, size_t bytes)
{
    const char *path = fuzz_path(name);

    remove(path); /* ext4 would write a truncated file out when it is closed */
    FILE *file = fopen(path, "we");
    CHECK(file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
    return path;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    return remove(path);
}

static void remove_folder(void)
{
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the signature is libFuzzer's */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    struct error error;

    snprintf(folder, sizeof(folder), "%s/rw-fuzz-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    CHECK(mkdtemp(folder));
    atexit(remove_folder);
    reactors_start_manual(read_clock);
    bdevs_start();
    CHECK(vhost_start(folder, NO_GROUP, &error) == 0);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    fuzz_one(&(struct input){data, size});
    fuzz_clear();
    return 0;
}
