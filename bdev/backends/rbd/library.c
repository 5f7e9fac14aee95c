#include "bdev/backends/rbd/library.h"

#include <dlfcn.h>
#include <pthread.h>

struct ceph_functions ceph;

static int load(struct error *error)
{
    /* It brings librados along. They are never unloaded, since they leave threads behind. */
    void *library = dlopen("librbd.so.1", RTLD_NOW | RTLD_LOCAL);

    if (!library)
        return fail(error, -ENOTSUP, "Ceph's libraries cannot be loaded (%.300s); install librbd1",
                    dlerror());
#define FIND(name)                                                                                 \
    if (!(ceph.name = dlsym(library, #name)))                                                      \
        return fail(error, -ENOTSUP, "Ceph's libraries lack %s; install release 16 or later",      \
                    #name);
    CEPH_FUNCTIONS(FIND)
    return 0;
}

int ceph_load(struct error *error)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool loaded;

    pthread_mutex_lock(&lock);
    int rc = loaded ? 0 : load(error);
    loaded = rc == 0;
    pthread_mutex_unlock(&lock);
    return rc;
}
