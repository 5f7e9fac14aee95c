/* What tells one drive from another and where it is, on folders like those of sysfs. */
#include "tests/unit/support/folder.h"

#include <unistd.h>

#include "bdev/backends/file/fabrics.h"
#include "bdev/backends/file/identity.h"

#define EUI "eui.0025385a00000001"

static const char *const disk = folder;
static char part[48];

static int make_disk(void **state)
{
    assert_int_equal(make_folder(state), 0);
    snprintf(part, sizeof(part), "%s/p1", disk);
    put("p1/partition", "1\n");
    put("p1/start", "2048\n");
    return 0;
}

static void be_namespace(const char *wwid, const char *serial, const char *nsid)
{
    put("wwid", wwid);
    put("device/serial", serial);
    put("nsid", nsid);
}

static void assert_identity(const char *device, const char *expected)
{
    char identity[IDENTITY_BYTES];

    assert_true(identity_of_folder(device, identity));
    assert_string_equal(identity, expected);
    assert_true(identity_matches(device, expected));
}

static void drives_that_share_an_id_are_told_apart(void **state)
{
    static const char ours[] = EUI " serial S1 nsid 1";

    be_namespace(EUI "\n", "S1      \n", "1\n");
    assert_identity(disk, ours);
    assert_identity(part, EUI " serial S1 nsid 1 from sector 2048");
    assert_false(identity_matches(part, ours));

    be_namespace(EUI, "S2", "1");
    assert_false(identity_matches(disk, ours));
    be_namespace(EUI, "S1", "11");
    assert_false(identity_matches(disk, ours));
    /* A namespace that was deleted and made again. */
    be_namespace("eui.0025385a00000002", "S1", "1");
    assert_false(identity_matches(disk, ours));
}

static void a_drive_is_found_whether_or_not_it_got_the_shared_id(void **state)
{
    be_namespace("nvme.144d-5331-4d-00000001", "S1", "1");
    assert_true(identity_matches(disk, EUI " serial S1 nsid 1"));
    assert_false(identity_matches(disk, EUI " serial S2 nsid 1"));
    assert_false(identity_matches(disk, "nvme.8086-5331-4e-00000001 serial S1 nsid 1"));
    be_namespace(EUI, "S1", "1");
    assert_true(identity_matches(disk, "nvme.144d-5331-4d-00000001 serial S1 nsid 1"));
}

static void what_the_first_release_saved_still_matches(void **state)
{
    be_namespace(EUI, "S1", "1");
    assert_true(identity_matches(disk, EUI));
    assert_true(identity_matches(part, EUI " from sector 2048"));
    assert_false(identity_matches(part, EUI));
    assert_false(identity_matches(disk, ""));
}

static void a_fabric_s_target_is_known_by_its_nqn(void **state)
{
    static const char ours[] = "uuid.1 nqn nqn.2026-01.com.example:a nsid 2";

    put("device/reconnect_delay", "10\n");
    put("device/subsysnqn", "nqn.2026-01.com.example:a\n");
    be_namespace("uuid.1", "random", "2");
    assert_identity(disk, ours);
    put("device/subsysnqn", "nqn.2026-01.com.example:b\n");
    assert_false(identity_matches(disk, ours));
}

static void a_scsi_disk_is_known_by_its_serial_too(void **state)
{
    put("device/wwid", "naa.5000\n");
    assert_identity(disk, "naa.5000");
    put_bytes("device/vpd_pg80", "\0\x80\0\4  Z1", 8);
    assert_identity(disk, "naa.5000 serial Z1");
    assert_false(identity_matches(disk, "naa.5000 serial Z2"));
}

static void link_to(const char *target, const char *name)
{
    assert_int_equal(symlink(path_to(target), path_to(name)), 0);
}

static void network_disks_are_on_a_fabric(void **state)
{
    assert_true(is_on_fabric(path_to("rbd0/")));
    assert_false(is_on_fabric(path_to("nbd12/")));
    assert_true(is_on_fabric(path_to("rnbd0/")));
    assert_false(is_on_fabric(path_to("loop0/")));
    assert_false(is_on_fabric(part));
    put("device/reconnect_delay", "10\n");
    assert_true(is_on_fabric(disk) && is_on_fabric(part));
}

static void scsi_disks_are_on_a_fabric_by_their_transport(void **state)
{
    put("sda/sda1/partition", "1\n");
    link_to("host0/target0/lun/", "sda/device");
    assert_false(is_on_fabric(path_to("sda/")));

    link_to("host1/session1/target1/lun/", "sdb/device");
    path_to("host1/session1/iscsi_session/");
    put("sdc/sdc1/partition", "1\n");
    link_to("host2/rport-2/target2/lun/", "sdc/device");
    path_to("host2/rport-2/fc_remote_ports/");
    assert_true(is_on_fabric(path_to("sdb/")));
    assert_true(is_on_fabric(path_to("sdc/sdc1/")));
    assert_false(is_on_fabric(path_to("sda/sda1/")));

    link_to("sdb", "dm-0/slaves/sdb");
    put("dm-0/dm/uuid", "LVM-abc\n");
    assert_false(is_on_fabric(path_to("dm-0/")));
    put("dm-0/dm/uuid", "part2-mpath-3600\n");
    assert_true(is_on_fabric(path_to("dm-0/")));
    put("dm-0/dm/uuid", "mpath-3600\n");
    assert_true(is_on_fabric(path_to("dm-0/")));
    link_to("sda", "dm-0/slaves/sda");
    assert_false(is_on_fabric(path_to("dm-0/")));
}

#define on_a_disk(test) cmocka_unit_test_setup_teardown(test, make_disk, remove_folder)

int main(void)
{
    const struct CMUnitTest tests[] = {
        on_a_disk(drives_that_share_an_id_are_told_apart),
        on_a_disk(a_drive_is_found_whether_or_not_it_got_the_shared_id),
        on_a_disk(what_the_first_release_saved_still_matches),
        on_a_disk(a_fabric_s_target_is_known_by_its_nqn),
        on_a_disk(a_scsi_disk_is_known_by_its_serial_too),
        on_a_disk(network_disks_are_on_a_fabric),
        on_a_disk(scsi_disks_are_on_a_fabric_by_their_transport),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
