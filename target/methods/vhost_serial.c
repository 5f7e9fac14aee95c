#include "target/methods/vhost_serial.h"

#include <stdio.h>
#include <string.h>

#include "base/control.h"
#include "base/crc32c.h"
#include "base/log.h"
#include "target/methods/kinds.h"
#include "target/objects/record.h"
#include "target/spdk/identity.h"

/* A made-up serial is the start of the bdev's name, a dash and eight hex digits. */
#define STEM_BYTES (VIRTIO_BLK_ID_BYTES - 9)

__thread bool replaying_disks;

static bool is_new(struct serial_options options)
{
    return !options.keep && !replaying_disks && !restoring_state;
}

static bool is_plain(char c)
{
    return c >= ' ' && c <= '~';
}

/* udev trims spaces from the ends, so two serials that differ only there would be one. */
static int check_text(const char *serial, size_t bytes_max, struct error *error)
{
    size_t length = strlen(serial);

    if (length == 0 || length > bytes_max)
        return fail(error, -EINVAL,
                    "serial '%.80s' has %zu bytes, and this kind of disk can show from 1 to %zu",
                    serial, length, bytes_max);
    for (const char *c = serial; *c; c++)
        if (!is_plain(*c) || (*c == ' ' && (c == serial || !c[1])))
            return fail(error, -EINVAL,
                        "serial '%s' must be printable ASCII, with no space at either end", serial);
    return 0;
}

static bool has_serial(const struct record *record, const char *serial)
{
    const char *chosen = spec_text(record->spec, "serial");

    if (chosen[0] || record->kind->role == ROLE_LUN)
        return strcmp(chosen, serial) == 0;
    return strlen(serial) <= VIRTIO_BLK_ID_BYTES &&
           strncmp(record_bdev(record), serial, VIRTIO_BLK_ID_BYTES) == 0;
}

/* A disk that is still being made has no record yet, but has the claim. */
static int take(const struct bdev *bdev, const char *serial, struct error *error)
{
    static const enum role roles[] = {ROLE_BLK, ROLE_LUN};
    const struct record *record;

    for (size_t i = 0; i < ARRAY_SIZE(roles); i++)
        TAILQ_FOREACH (record, &records[roles[i]], role_link)
            if (has_serial(record, serial) && strcmp(record_bdev(record), bdev->name) != 0)
                return fail_for(error, -EEXIST, "exists", "controller", record_name(record),
                                "controller '%s' shows the serial '%s' already; choose another, or "
                                "give 'keep_serial' if no VM has both",
                                record_name(record), serial);
    return control_claim("serial", serial, error);
}

/* From the name and not the UUID, which a script that makes a file's bdev anew does not keep. */
static void make_up(const char *name, uint32_t salt, char serial[VIRTIO_BLK_ID_BYTES + 1])
{
    snprintf(serial, VIRTIO_BLK_ID_BYTES + 1, "%.*s-%08x", STEM_BYTES, name,
             crc32c(0, name, strlen(name)) + salt);
    for (char *c = serial; *c; c++)
        if (!is_plain(*c) || *c == ' ')
            *c = '_';
}

int serial_choose_blk(const struct bdev *bdev, struct serial_options options,
                      char serial[VIRTIO_BLK_ID_BYTES], struct error *error)
{
    char text[VIRTIO_BLK_ID_BYTES + 1] = "";
    uint32_t salt = 0;
    int rc;

    /* SPDK never made one up. */
    options.keep |= !options.given && spdk_identity_is_default(bdev);
    if (options.given && (rc = check_text(options.given, VIRTIO_BLK_ID_BYTES, error)) < 0)
        return rc;
    snprintf(text, sizeof(text), "%.*s", VIRTIO_BLK_ID_BYTES, options.given ?: bdev->name);
    while ((rc = is_new(options) ? take(bdev, text, error) : 0) == -EEXIST && !options.given)
        make_up(bdev->name, salt++, text);
    if (rc == 0 && salt)
        log_info("bdev '%s' gets the serial '%s', since another disk has '%.*s'", bdev->name, text,
                 VIRTIO_BLK_ID_BYTES, bdev->name);
    memset(serial, 0, VIRTIO_BLK_ID_BYTES);
    memcpy(serial, text, strnlen(text, VIRTIO_BLK_ID_BYTES));
    return rc;
}

int serial_choose_lun(const struct bdev *bdev, struct serial_options options, char *serial,
                      size_t size, struct error *error)
{
    snprintf(serial, size, "%s", options.given ?: "");
    if (!options.given)
        return 0;
    return check_text(options.given, size - 1, error)
               ?: is_new(options) ? take(bdev, serial, error)
                                  : 0;
}
