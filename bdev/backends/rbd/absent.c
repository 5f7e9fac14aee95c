/* Stands in for image.c in a build without Ceph's headers. No image opens, so none is used. */
#include "bdev/backends/rbd/image.h"
#include "bdev/backends/rbd/library.h"

#if !HAVE_RBD
#define UNREACHABLE assert_failed("an image is open", __FILE__, __LINE__)

void bdev_rbd_set_owner(const char *rpc_socket)
{
}

int image_open(struct image *image, uint64_t *size, struct error *error)
{
    return fail(error, -ENOTSUP,
                "this ringwayd was built without Ceph's headers; install librbd-dev, and build "
                "it again from clean");
}

int image_reopen(struct image *image, bool needs_turn, struct error *error)
{
    UNREACHABLE;
}

void image_close(struct image *image)
{
    UNREACHABLE;
}

int image_take_turn(struct image *image, struct error *error)
{
    UNREACHABLE;
}

void image_yield_turn(struct image *image)
{
    UNREACHABLE;
}

int image_ping(struct image *image, struct error *error)
{
    UNREACHABLE;
}

int image_grow(struct image *image, uint64_t *size, struct error *error)
{
    UNREACHABLE;
}

void image_submit(struct image *image, struct remote_io *io)
{
    UNREACHABLE;
}

int image_finish(struct remote_io *io)
{
    UNREACHABLE;
}
#endif
