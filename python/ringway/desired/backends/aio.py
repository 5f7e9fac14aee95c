from ringway.desired.backends._file import FileBackend


class Aio(FileBackend):
    """A file or a block device, through libaio, for hosts that forbid io_uring."""

    create_method = "bdev_aio_create"
    delete_method = "bdev_aio_delete"


backend = Aio()
