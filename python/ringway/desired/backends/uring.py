from ringway.desired.backends._file import FileBackend


class Uring(FileBackend):
    """A file or a block device, through io_uring."""

    create_method = "bdev_uring_create"
    delete_method = "bdev_uring_delete"


backend = Uring()
