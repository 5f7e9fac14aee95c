#include "target/rpc/reasons.h"

#include <stdlib.h>
#include <string.h>

#include "target/rpc/method.h"

static const struct reason {
    const char *name; /* programs match these, so one never changes its meaning */
    const char *remedy;
    int codes[3]; /* which have this reason, unless the error names another */
} reasons[] = {
    {"failed", "Remove the cause that the message names, and call again"},
    {"invalid", "Correct the request", {-EINVAL, RPC_INVALID_REQUEST, RPC_PARSE_ERROR}},
    {"unknown_method", "rpc_get_methods lists the methods", {RPC_METHOD_NOT_FOUND}},
    {"not_found",
     "Check the name; state_get_missing lists what is recorded but missing",
     {-ENODEV}},
    {"file_absent", "Check the path, and mount or restore what holds it", {-ENOENT}},
    {"device_absent", "Connect the device again; it is taken up by itself"},
    {"exists", "Choose another name, or delete what has this one", {-EEXIST}},
    {"in_use", "Remove what uses it first", {-EBUSY}},
    {"vm_connected", "Stop the VM, or detach its disk first"},
    {"locked", "End what holds the file or device; lslocks and lsblk show it"},
    {"reserved", "Bring the missing device back, or give it up with state_forget"},
    {"busy", "Call again; if it stays busy, fix the storage under it"},
    {"hung", "Fix the storage, and then look whether the call has taken effect"},
    {"waiting", "Wait: it is tried again by itself", {-EINPROGRESS}},
    {"unreachable", "Fix the connection to the storage", {-ETIMEDOUT}},
    {"denied", "Give the daemon's user access", {-EACCES}},
    {"read_only", "Use it read-only, or make it writable", {-EROFS}},
    {"read_only_socket", "Use the main RPC socket, which needs more rights"},
    {"io_error", "Check the device; the kernel's log may say more", {-EIO}},
    {"no_space", "Free some space", {-ENOSPC, -EDQUOT}},
    {"no_memory", "Free memory, or raise the daemon's limit", {-ENOMEM}},
    {"no_descriptors",
     "Raise the daemon's limit of open files (LimitNOFILE, ulimit -n)",
     {-EMFILE, -ENFILE}},
    {"limit", "Ask for less at a time, or delete what is not needed", {-ENOBUFS}},
    {"stopping", "Call again when the daemon is back", {-ECANCELED}},
    {"cancelled", "Start it again, if it is still wanted"},
    {"state_unwritable", "Make the state folder writable, or free space there"},
    {"unsaved", "Fix the state folder before the daemon stops"},
    {"container", "Import it as a volume, or serve its bytes as they are with raw"},
    {"holds_data", "Choose another bdev, or destroy its contents with force"},
    {"holds_store", "Open that store with bdev_examine, or destroy it with force"},
    {"raid_incomplete", "Bring its legs back. If one is lost for good, start a mirror from another "
                        "with bdev_raid_start and from_base_bdev"},
    {"raid_split_brain", "Choose the leg to keep with bdev_raid_start and from_base_bdev"},
    {"raid_foreign",
     "If no guest has had these bdevs, as after a change of the host's id, start it "
     "with bdev_raid_start and adopt"},
    {"store_recorded", "Bring the recorded store back, or give it up with state_forget"},
    {"store_damaged",
     "Do not create it anew. Check and repair it with bdev_lvol_check_lvstore, or read it with "
     "bdev_examine and salvage",
     {-EUCLEAN}},
    {"store_absent", "Do not create it anew. Put the drive or file that held it back in its place"},
    {"store_foreign", "If no guest has had this bdev, as after a change of the host's id, open it "
                      "with bdev_examine"},
    {"store_copy",
     "Open the right copy with bdev_examine, and any other with bdev_examine and copy_as"},
    {"store_newer", "Upgrade Ringway", {-EPROTONOSUPPORT}},
    {"store_closed", "Open it with bdev_examine"},
    {"store_salvaged", "Copy its volumes out, and close it with bdev_lvol_close_lvstore"},
    {"store_failed", "Fix its bdev, close it with bdev_lvol_close_lvstore, and open it again"},
    {"wrong_base",
     "Import the backups of a chain in their order, into a volume that nobody writes"},
    {"in_transit", "Wait for the move, or resolve it; bdev_lvol_get_transits shows it"},
    {"source_missing",
     "Create the bdev that the volume was cloned from again, with its name or UUID"},
    {"source_changed", "Put the image that the volume was cloned from back"},
    {"store_not_open", "Open that store, or give lvs_name if the volume was in another"},
    {"quota_full", "Delete volumes or snapshots under that quota, or raise it"},
    {"overcommit", "Delete volumes, grow the store, or raise its cap"},
    {"key_missing", "Put the key file in its place, for the daemon's user to read"},
    {"key_exposed",
     "Give the key file to the daemon's user, with mode 0400; change a key that has leaked"},
    {"key_wrong", "Put the right key into the key file, or name another with bdev_luks_set_key"},
    {"key_costly", "Give the device a cheaper key slot with cryptsetup"},
    {"not_luks", "Check the bdev. If its header is damaged, restore that from a backup"},
    {"encrypted", "Reach an encrypted volume's data through a disk, or through bdev_luks_create"},
    {"store_full", "Delete volumes or snapshots, or grow the store"},
};

static bool fits(const struct reason *reason, const struct error *error)
{
    if (error->reason)
        return error_is(error, reason->name);
    for (size_t i = 0; i < ARRAY_SIZE(reason->codes); i++)
        if (reason->codes[i] && reason->codes[i] == error->code)
            return true;
    return false;
}

json_t *describe_reason(const struct error *error)
{
    const struct reason *reason = reasons + ARRAY_SIZE(reasons) - 1;

    while (reason > reasons && !fits(reason, error))
        reason--;
    return json_pack("{ss ss}", "reason", error->reason ?: reason->name, "remedy", reason->remedy);
}

json_t *text_to_json(const char *text)
{
    json_t *string = json_string(text);

    if (string)
        return string;

    char *copy = must_strdup(text);
    for (char *c = copy; *c; c++)
        if (*c & 0x80)
            *c = '?';
    string = json_string(copy);
    free(copy);
    return string;
}
