from ringway.desired.backends._memory import MemoryBackend


class Malloc(MemoryBackend):
    """A RAM disk, which is empty after a restart."""

    create_method = "bdev_malloc_create"
    delete_method = "bdev_malloc_delete"
    volatile = True


backend = Malloc()
