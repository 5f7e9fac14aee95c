"""ringwayd and SPDK's vhost, which are set up by the same calls."""

import os
from pathlib import Path
from typing import Any, ClassVar

from ringway.bench import host
from ringway.bench.errors import CannotRunError
from ringway.bench.target import NULL_DISK_BYTES, Target
from ringway.bench.work import MIB, NULL, Layout, Storage
from ringway.client import Client
from ringway.errors import TransportError

CALL_SECONDS = 600
# SPDK finds no block size for a file by itself.
FILE_BLOCK_BYTES = 4096
# Room on a RAM disk for a store's metadata.
STORE_SPARE_MIB = 32


def _ram_mib(layout: Layout) -> int:
    vms = sum(layout.storage_of(vm).kind == "ram" for vm in range(layout.vms))
    return vms * (layout.disk_mib or 0) + STORE_SPARE_MIB if vms else 0


class Daemon(Target):
    client: Client
    drive_options: ClassVar[dict[str, bool]] = {}
    serves_vhost: ClassVar[bool] = True

    def start(self, layout: Layout | None = None) -> None:
        """Start it empty, with room for this layout."""
        raise NotImplementedError

    def serve(self, layout: Layout) -> None:
        host.need_memory(_ram_mib(layout))
        self.start(layout)
        disks: dict[int, str] = {}
        for index in range(min(len(layout.storage), layout.vms)):
            disks |= zip(layout.vms_on(index), self._create_disks(layout, index), strict=True)
        for vm, disk in sorted(disks.items()):
            if layout.iops_limit:
                self.client.call("bdev_set_qos_limit", name=disk, rw_ios_per_sec=layout.iops_limit)
            self._create_controller(layout, vm, disk)

    def open(self, storage: Storage, name: str) -> str:
        """Make a bdev of a file, a drive or an image, and return its name."""
        if storage.kind == "rbd":
            return str(self.client.call("bdev_rbd_create", name=name, **storage.rbd))
        if storage.kind == "file":
            return self._open_file(storage, name)
        pcie: dict[str, object] = {"trtype": "PCIe", "traddr": storage.name, **self.drive_options}
        drive = storage.trid or pcie
        names = self.client.call("bdev_nvme_attach_controller", name=name, **drive)
        if not names:
            raise CannotRunError(f"{storage.name} has no namespace that can be served")
        return str(names[0])

    def busy_seconds(self) -> float:
        """The reactors' turns that found work, and all that the other threads did."""
        found, pid = self.client.call("framework_get_reactors"), self.process.pid
        polling = sum(host.thread_cpu_seconds(pid, each["tid"]) for each in found["reactors"])
        others = host.cpu_seconds(pid) - polling
        return float(sum(each["busy"] for each in found["reactors"]) / found["tick_rate"] + others)

    def _start(self, *flags: str, **options: Any) -> None:
        rpc = self.folder / "rpc"
        self.client = self._resources.enter_context(Client(rpc, CALL_SECONDS))
        sockets = ("-S", str(self.folder)) if self.serves_vhost else ()
        flags = (*sockets, "-r", str(rpc), "-m", host.cpu_list(self.cpus), *flags)
        self._launch([self.program, *flags], self._answers, **options)

    def _answers(self) -> bool:
        try:
            self.methods = set(self.client.call("rpc_get_methods"))
        except TransportError:
            return False
        return True

    def _open_file(self, storage: Storage, name: str) -> str:
        raise NotImplementedError

    def _create_store(self, base: str, name: str) -> None:
        raise NotImplementedError

    def _create_file(self, method: str, **params: object) -> str:
        self.notes.add(f"files through {method}")
        return str(self.client.call(method, block_size=FILE_BLOCK_BYTES, **params))

    def _create_disks(self, layout: Layout, index: int) -> list[str]:
        storage, vms, call = layout.storage[index], layout.vms_on(index), self.client.call
        blocks = NULL_DISK_BYTES // 512
        if storage == NULL:
            return [
                call("bdev_null_create", name=f"vm{vm}", num_blocks=blocks, block_size=512)
                for vm in vms
            ]
        if storage.kind == "null":
            base = call("bdev_null_create", name="null", num_blocks=blocks, block_size=512)
        elif storage.kind == "ram":
            blocks = _ram_mib(layout) * MIB // 512
            base = call("bdev_malloc_create", name="ram", num_blocks=blocks, block_size=512)
        else:
            base = self.open(storage, f"base{index}")
        mib = layout.extent(index)[1] // MIB
        if not layout.volumes:
            return list(
                call("bdev_split_create", base_bdev=base, split_count=len(vms), split_size_mb=mib)
            )
        self._create_store(base, store := f"pool{index}")
        return [
            call("bdev_lvol_create", lvs_name=store, lvol_name=f"vm{vm}", size_in_mib=mib)
            for vm in vms
        ]

    def _create_controller(self, layout: Layout, vm: int, disk: str) -> None:
        ctrlr, call = f"vm{vm}", self.client.call
        options: dict[str, object] = {"cpumask": hex(1 << self.cpus[vm % len(self.cpus)])}
        if layout.packed:
            options["packed_ring"] = True
        if layout.scsi:
            call("vhost_create_scsi_controller", ctrlr=ctrlr, **options)
            call("vhost_scsi_controller_add_target", ctrlr=ctrlr, scsi_target_num=0, bdev_name=disk)
        else:
            options["readonly"] = not layout.storage_of(vm).writable
            call("vhost_create_blk_controller", ctrlr=ctrlr, dev_name=disk, **options)


class Ringway(Daemon):
    # As SPDK always does.
    drive_options: ClassVar[dict[str, bool]] = {"pin_guest_memory": True}
    name = "ringway"

    def start(self, layout: Layout | None = None) -> None:
        self._start()
        if layout:
            # A store that is on a drive must not be opened, or claim it.
            self.client.call("bdev_set_options", bdev_auto_examine=False)

    def _open_file(self, storage: Storage, name: str) -> str:
        method, readonly = f"bdev_{storage.engine}_create", not storage.writable
        # Two of our daemons may take turns on the scratch file.
        access = {"readonly": readonly} | ({} if storage.real else {"shared": True})
        return self._create_file(method, name=name, filename=storage.name, **access)

    def _create_store(self, base: str, name: str) -> None:
        self.client.call("bdev_lvol_create_lvstore", bdev_name=base, lvs_name=name, force=True)


class Spdk(Daemon):
    name = "spdk"
    variable: ClassVar[str] = "SPDK_VHOST"
    program_name: ClassVar[str] = "vhost"
    # Its default buffer caches run out at about this many disks, and the rest hang.
    DISKS_WITH_DEFAULT_CACHES = 24
    BASE_MIB = 1024

    @classmethod
    def locate(cls) -> Path:
        if not (name := os.environ.get(cls.variable)):
            raise CannotRunError(f"{cls.variable} does not name SPDK's {cls.program_name} program")
        if not (program := host.which(name)):
            raise CannotRunError(f"{cls.variable} is {name}, which is not a program")
        return program

    def serve(self, layout: Layout) -> None:
        if layout.scsi and layout.packed:
            raise CannotRunError("it has no packed rings for SCSI")
        super().serve(layout)

    def start(self, layout: Layout | None = None) -> None:
        disks = layout.vms if layout else 0
        mib = self.BASE_MIB + 2 * disks + (_ram_mib(layout) if layout else 0)
        vfio = bool(layout and any(storage.kind == "nvme" for storage in layout.storage))
        free_mib = host.meminfo("HugePages_Free") * host.meminfo("Hugepagesize") >> 10
        mounted = any(
            kind == "hugetlbfs" and os.access(folder, os.W_OK) for _, folder, kind in host.mounts()
        )
        huge = mounted and free_mib >= mib
        if vfio and not huge:
            raise CannotRunError(f"its NVMe driver needs {mib} MiB of free hugepages")
        self.notes.add("on hugepages" if huge else "with --no-huge, as too few hugepages were free")
        flags = ["-s", str(mib), "--huge-unlink" if huge else "--no-huge", *["-u"] * (not vfio)]
        flags += ["--disable-cpumask-locks", "--num-trace-entries", "0", "--wait-for-rpc"]
        # DPDK would leave its files in /var/run.
        self._start(*flags, env=os.environ | {"RUNTIME_DIRECTORY": str(self.folder)})

        options: dict[str, object] = {"bdev_auto_examine": False}
        if disks > self.DISKS_WITH_DEFAULT_CACHES:
            self.notes.add(f"smaller buffer caches above {self.DISKS_WITH_DEFAULT_CACHES} disks")
            options |= {"iobuf_small_cache_size": 8, "iobuf_large_cache_size": 1}
            self.client.call("accel_set_options", small_cache_size=8, large_cache_size=1)
        self.client.call("bdev_set_options", **options)
        self.client.call("framework_start_init")

    def _open_file(self, storage: Storage, name: str) -> str:
        method = f"bdev_{storage.engine}_create"
        if method not in self.methods:
            method = "bdev_aio_create"
        return self._create_file(method, name=name, filename=storage.name)

    def _create_store(self, base: str, name: str) -> None:
        self.client.call(
            "bdev_lvol_create_lvstore", bdev_name=base, lvs_name=name, clear_method="none"
        )
