/* python/ringway/images/formats.py knows the same formats, for an import. */
#include "bdev/backends/file/container.h"

#include <string.h>
#include <unistd.h>

#include "base/control.h"

/* Enough for direct I/O on any sector size that a file bdev takes. */
/* How a volume store starts, in every version of its format. */
#define STORE_MAGIC "RINGWAYV"
#define UNIT_BYTES (64 * KIB)
#define TRAILER_BYTES 512
#define MAGIC(text) text, sizeof(text) - 1

struct magic {
    const char *what;
    size_t offset;
    const char *bytes;
    size_t length;
};

static const struct magic at_start[] = {
    {"a qcow2 image", 0, MAGIC("QFI\xfb")},
    {"a QED image", 0, MAGIC("QED\0")},
    {"a VMDK image", 0, MAGIC("KDMV")},
    {"a VMDK image", 0, MAGIC("COWD")},
    {"a VMDK descriptor", 0, MAGIC("# Disk DescriptorFile")},
    {"a VHDX image", 0, MAGIC("vhdxfile")},
    {"a VHD image", 0, MAGIC("conectix")},
    {"a VDI image", 64, MAGIC("\x7f\x10\xda\xbe")},
    {"a Parallels image", 0, MAGIC("WithoutFreeSpace")},
    {"a Parallels image", 0, MAGIC("WithouFreSpacExt")},
    {"a Bochs image", 0, MAGIC("Bochs Virtual HD Image")},
    {"a cloop image", 0, MAGIC("#!/bin/sh\n#V2.0 Format\n")},
    {"an xz file", 0, MAGIC("\3757zXZ\0")},
    {"an lzma file", 0, MAGIC("\x5d\0\0")},
    {"a gzip file", 0, MAGIC("\x1f\x8b\x08")},
    {"a bzip2 file", 4, MAGIC("1AY&SY")},
    {"a zstd file", 0, MAGIC("\x28\xb5\x2f\xfd")},
    {"a zstd file", 0, MAGIC("\x50\x2a\x4d\x18")},
    {"an lz4 file", 0, MAGIC("\x04\x22\x4d\x18")},
    {"an lzip file", 0, MAGIC("LZIP\x01")},
    {"an lzop file", 0, MAGIC("\x89LZO\0")},
    {"a zip archive", 0, MAGIC("PK\x03\x04")},
    {"a tar or OVA archive", 257, MAGIC("ustar")},
    {"a 7-Zip archive", 0, MAGIC("7z\xbc\xaf\x27\x1c")},
    {"a RAR archive", 0, MAGIC("Rar!\x1a\x07")},
    {"a Proxmox backup", 0, MAGIC("VMA\0\0\0\0\x01")},
    {"an Android sparse image", 0, MAGIC("\x3a\xff\x26\xed")},
    {0},
};

static const struct magic in_trailer[] = {
    {"a VHD image", 0, MAGIC("conectix")},
    {"a DMG image", 0, MAGIC("koly\0\0\0\x04")},
    {0},
};

static const char *look_for(const struct magic *magic, const char *data)
{
    while (magic->what && memcmp(data + magic->offset, magic->bytes, magic->length) != 0)
        magic++;
    return magic->what;
}

/* What cannot be read is no container. The bdev's health will show that trouble. */
static const char *recognise(const struct backing *backing, uint64_t size, char *buffer)
{
    CONTROL_UNLOCKED("its file");
    uint64_t trailer = size - MIN(size, TRAILER_BYTES), start = align_down(trailer, UNIT_BYTES);

    /* The end of a store is some volume's data. */
    if (pread(backing->fd, buffer, UNIT_BYTES, 0) < 0 ||
        memcmp(buffer, STORE_MAGIC, strlen(STORE_MAGIC)) == 0)
        return NULL;

    const char *what = look_for(at_start, buffer);
    if (what || backing->is_device || pread(backing->fd, buffer, 2 * UNIT_BYTES, start) < 0)
        return what;
    return look_for(in_trailer, buffer + (trailer - start));
}

int container_refuse(const struct backing *backing, struct error *error)
{
    uint64_t size;
    int rc = backing_size(backing, &size, error);
    char *buffer = rc == 0 ? pages_alloc(2 * UNIT_BYTES) : NULL;

    if (!buffer)
        return rc ?: fail(error, -ENOMEM, "no memory is left to look at '%s'", backing->path);

    const char *what = recognise(backing, size, buffer);
    pages_free(buffer, 2 * UNIT_BYTES);
    if (!what)
        return 0;
    return fail_for(error, -EINVAL, "container", "file", backing->path,
                    "'%.200s' is %s, and a bdev serves a file's bytes as they are. Make a volume "
                    "of it with `ringway volume import`; or, if it is a raw disk whose guest wrote "
                    "that, give 'raw'",
                    backing->path, what);
}
