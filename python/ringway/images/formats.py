"""Tells what a file is by its content. bdev/backends/file/container.c does so for the daemon."""

import re
from typing import Literal, NamedTuple

from ringway.errors import RingwayError

HEAD_BYTES = 64 << 10
TAIL_BYTES = 512
#: Those that a volume can have, whatever its store's are.
BLOCK_SIZES = (512, 1024, 2048, 4096)


class ImageError(RingwayError):
    """The message ends a sentence that begins with the image's name."""


class Format(NamedTuple):
    """`tool` is qemu-img's driver for a disk, and the command that unpacks what is packed."""

    name: str
    kind: Literal["disk", "packed", "tar", "zip", "refused"]
    tool: str = ""


DMG = Format("DMG", "disk", "dmg")
_MAGICS = {
    rb"QFI\xfb\0\0\0\x01": Format("qcow", "disk", "qcow"),
    rb"QFI\xfb": Format("qcow2", "disk", "qcow2"),
    rb"QED\0": Format("QED", "disk", "qed"),
    rb"KDMV|COWD": Format("VMDK", "disk", "vmdk"),
    rb"vhdxfile": Format("VHDX", "disk", "vhdx"),
    rb"conectix": Format("VHD", "disk", "vpc"),
    rb".{64}\x7f\x10\xda\xbe": Format("VDI", "disk", "vdi"),
    rb"WithoutFreeSpace|WithouFreSpacExt": Format("Parallels", "disk", "parallels"),
    rb"Bochs Virtual HD Image": Format("Bochs", "disk", "bochs"),
    rb"#!/bin/sh\n#V2\.0 Format\n": Format("cloop", "disk", "cloop"),
    rb"\xfd7zXZ\0": Format("xz", "packed", "xz -T0 --memlimit-decompress=2GiB"),
    rb"\x5d\0\0..(\xff{8}|.{5}\0{3})\0(?!\0{16})": Format(
        "lzma", "packed", "xz --format=lzma --memlimit-decompress=2GiB"
    ),
    rb"\x1f\x8b\x08|\x1f\x9d\x90": Format("gzip", "packed", "gzip"),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": Format("bzip2", "packed", "bzip2"),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": Format("zstd", "packed", "zstd --long=31"),
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18": Format("lz4", "packed", "lz4"),
    rb"LZIP\x01": Format("lzip", "packed", "lzip"),
    rb"\x89LZO\0": Format("lzop", "packed", "lzop"),
    rb"PK(\x03\x04|\x05\x06)": Format("zip", "zip"),
    rb".{257}ustar": Format("tar", "tar"),
    rb"(\xef\xbb\xbf)?(#[^\n\0]*\n|[ \r]*\n)*version=[123]\r?\n|# Disk DescriptorFile": Format(
        "a VMDK descriptor, which only names other files; import its -flat.vmdk file, or join "
        "them with `qemu-img convert`",
        "refused",
    ),
    rb"7z\xbc\xaf\x27\x1c": Format("a 7-Zip archive; unpack it first", "refused"),
    rb"Rar!\x1a\x07": Format("a RAR archive; unpack it first", "refused"),
    rb"VMA\0\0\0\0\x01": Format("a Proxmox backup; unpack it with `vma extract`", "refused"),
    rb"\x3a\xff\x26\xed": Format("an Android sparse image; convert it with simg2img", "refused"),
    rb"(\xef\xbb\xbf)?\s*(?i:<!doctype html|<html|<\?xml)": Format(
        "a web page or other markup, not a disk image; check the download", "refused"
    ),
}


def recognise(head: bytes) -> Format | None:
    """None for a raw disk. A LUKS header is its guest's, so that counts as raw too."""
    return next((kind for magic, kind in _MAGICS.items() if re.match(magic, head, re.DOTALL)), None)


def gpt_block_size(head: bytes) -> int | None:
    """A GPT's header is in a disk's second block."""
    return next((size for size in BLOCK_SIZES if head.startswith(b"EFI PART", size)), None)


def is_dmg_trailer(tail: bytes) -> bool:
    return tail.startswith(b"koly\0\0\0\x04\0\0\x02\0")


def is_vhd_footer(tail: bytes, offset: int) -> bool:
    """A VHD of the fixed type is a raw disk, and then a footer that gives its size."""
    fields = tail[:8], int.from_bytes(tail[48:56], "big"), int.from_bytes(tail[60:64], "big")
    return fields == (b"conectix", offset, 2)
