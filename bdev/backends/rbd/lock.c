#include "bdev/backends/rbd/lock.h"

#include "bdev/backends/rbd/cluster.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host_id.h"
#include "base/log.h"

/* Other releases of Ringway look for these, and read cookies. They must never change. */
#define OPEN_LOCK "ringway.open"
#define TURN_LOCK "ringway.turn"
#define TAG "ringway"
#define LIBRBD_LOCK "rbd_lock"

/* A stopped process or a host that is cut off can outlast Ceph's default of an hour. */
#define FENCE_SECONDS (30 * 24 * 3600)

#define HOLDERS_MAX 256
#define WATCHERS_MAX 1024
#define LIST_BYTES (HOLDERS_MAX * 256)
#define TRIES 4

/* A cookie is "OWNER START SERIAL HOST". A daemon has its predecessor's OWNER and a later START. */
static char owner[UUID_STR_LEN], host[HOST_NAME_MAX + 1];
static uint64_t start_ns;

static pthread_mutex_t images_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, image) images;

struct holders {
    unsigned count;
    struct holder {
        char *client, *cookie, *address;
    } list[HOLDERS_MAX];
    char clients[LIST_BYTES], cookies[LIST_BYTES], addresses[LIST_BYTES];
};

enum kinship {
    OURSELVES,
    SIBLING, /* another image of this process */
    CLOSING_SIBLING,
    PAST_SIBLING, /* whose writes have all ended */
    PREDECESSOR,
    SUCCESSOR, /* we were taken for dead */
    STRANGER,
};

/* Host names are not always unique, and boot ids are. After a reboot, we are a stranger. */
void bdev_rbd_set_owner(const char *rpc_socket)
{
    char path[PATH_MAX], seed[HOST_ID_BYTES + sizeof(host) + PATH_MAX + 2];
    uuid_t id, space = {0};

    start_ns = clock_ns();
    gethostname(host, sizeof(host) - 1);
    if (!realpath(rpc_socket, path))
        snprintf(path, sizeof(path), "%s", rpc_socket);
    uuid_generate_sha1(id, space, seed,
                       snprintf(seed, sizeof(seed), "%s %s %s", boot_id(), host, path));
    uuid_unparse_lower(id, owner);
}

void lock_enrol(struct image *image)
{
    static unsigned long serial;

    pthread_mutex_lock(&images_lock);
    snprintf(image->cookie, sizeof(image->cookie), "%s %lu %lu %s", owner, start_ns, ++serial,
             host);
    LIST_INSERT_HEAD(&images, image, link);
    pthread_mutex_unlock(&images_lock);
}

void lock_withdraw(struct image *image)
{
    pthread_mutex_lock(&images_lock);
    LIST_REMOVE(image, link);
    pthread_mutex_unlock(&images_lock);
}

static uint64_t id_of(const struct holder *holder)
{
    const char *dot = strchr(holder->client, '.');

    return dot ? strtoull(dot + 1, NULL, 10) : 0;
}

static const char *host_of(const struct holder *holder)
{
    const char *space = strrchr(holder->cookie, ' ');

    return space ? space + 1 : "";
}

static enum kinship kinship_of(const struct image *image, const struct holder *holder)
{
    enum kinship kinship = PAST_SIBLING;
    const struct image *other;

    if (strncmp(holder->cookie, owner, strlen(owner)) != 0)
        return STRANGER;
    uint64_t its_start_ns = strtoull(holder->cookie + strlen(owner), NULL, 10);
    if (its_start_ns != start_ns)
        return its_start_ns < start_ns ? PREDECESSOR : SUCCESSOR;
    if (strcmp(holder->cookie, image->cookie) == 0)
        return id_of(holder) == image->cluster->client_id ? OURSELVES : PAST_SIBLING;
    pthread_mutex_lock(&images_lock);
    LIST_FOREACH (other, &images, link)
        if (strcmp(holder->cookie, other->cookie) == 0)
            kinship = load_acquire(other->closing) ? CLOSING_SIBLING : SIBLING;
    pthread_mutex_unlock(&images_lock);
    return kinship;
}

static int list_holders(struct image *image, const char *name, struct holders *holders,
                        struct error *error)
{
    char tag[256], *client = holders->clients, *cookie = holders->cookies;
    char *address = holders->addresses;
    int exclusive;
    ssize_t count = ceph.rados_list_lockers(
        image->pool, image->header, name, &exclusive, tag, &(size_t){sizeof(tag)}, client,
        &(size_t){LIST_BYTES}, cookie, &(size_t){LIST_BYTES}, address, &(size_t){LIST_BYTES});

    if (count < 0 || count > HOLDERS_MAX)
        return fail(error, count < 0 ? count : -ERANGE, "cannot list the holders of its lock %s",
                    name);
    for (holders->count = 0; holders->count < count;) {
        holders->list[holders->count++] = (struct holder){client, cookie, address};
        client += strlen(client) + 1;
        cookie += strlen(cookie) + 1;
        address += strlen(address) + 1;
    }
    return 0;
}

/* Returns 1 if the holder watches the image, or has released the lock since it was listed. */
static int is_alive(struct image *image, const char *name, const struct holder *holder,
                    struct error *error)
{
    rbd_image_watcher_t *watchers = must_alloc(WATCHERS_MAX * sizeof(*watchers));
    size_t count = WATCHERS_MAX;
    bool watches = false, holds = false;
    int rc = ceph.rbd_watchers_list(image->handle, watchers, &count);

    for (size_t i = 0; rc >= 0 && i < count; i++)
        watches |= (uint64_t)watchers[i].id == id_of(holder);
    if (rc >= 0)
        ceph.rbd_watchers_list_cleanup(watchers, count);
    free(watchers);
    if (rc < 0 || watches)
        return watches ? 1 : fail(error, rc, "cannot list its watchers");

    struct holders *now = must_alloc(sizeof(*now));
    rc = list_holders(image, name, now, error);
    for (unsigned i = 0; i < now->count; i++)
        holds |= id_of(&now->list[i]) == id_of(holder) &&
                 strcmp(now->list[i].cookie, holder->cookie) == 0;
    free(now);
    return rc < 0 ? rc : !holds;
}

static int check_gone(struct image *image, const char *name, const struct holder *holder,
                      enum kinship kinship, struct error *error)
{
    if (kinship == SIBLING)
        return fail(error, -EBUSY, "another bdev of this daemon has it; delete that first");
    if (kinship == SUCCESSOR)
        return fail(error, -EBUSY, "a newer daemon with the same RPC socket has it");
    if (kinship == CLOSING_SIBLING)
        return fail(error, -EAGAIN, "a deleted bdev's writes to it have not ended");

    int rc = kinship == STRANGER ? is_alive(image, name, holder, error) : 0;
    if (rc <= 0)
        return rc;
    if (strcmp(name, TURN_LOCK) == 0)
        return fail(error, -EBUSY, "the daemon on host '%.64s' (%.80s) is using it",
                    host_of(holder), holder->address);
    return fail(error, -EBUSY,
                "it is locked by the daemon on host '%.64s' (%.80s); delete its bdev there, or "
                "say 'shared' on both. A dead daemon's lock lapses in about 30 s",
                host_of(holder), holder->address);
}

/* An OSD serves our requests only once it has our map, and then refuses the fenced ones. */
static int catch_up(struct image *image, struct error *error)
{
    int rc = ceph.rados_wait_for_latest_osdmap(image->cluster->rados);

    return rc < 0 ? fail(error, rc, "cannot get the cluster's newest map") : 0;
}

/* Ceph keeps an address's first expiry. To remove the entry and add it anew would let writes in. */
static void check_expiry(struct image *image, const struct holder *holder)
{
    const char *command = "{\"prefix\": \"osd blocklist ls\"}";
    char *list = NULL, *status = NULL, start[128], until[32] = "";
    size_t bytes = 0, status_bytes = 0;
    struct tm expiry = {0};
    int rc = ceph.rados_mon_command(image->cluster->rados, &command, 1, "", 0, &list, &bytes,
                                    &status, &status_bytes);

    /* A line is "ADDRESS TIME", with no "v1:" before it. At this scale, time zones do not matter.
     */
    const char *type_end = holder->address[0] == 'v' ? strchr(holder->address, ':') : NULL;
    snprintf(start, sizeof(start), "%s ", type_end ? type_end + 1 : holder->address);
    const char *line = rc == 0 && list ? memmem(list, bytes, start, strlen(start)) : NULL;
    if (line) {
        const char *rest = line + strlen(start);

        memcpy(until, rest, MIN((size_t)(list + bytes - rest), strlen("2000-01-01T00:00")));
    }
    ceph.rados_buffer_free(list);
    ceph.rados_buffer_free(status);

    if (!strptime(until, "%Y-%m-%dT%H:%M", &expiry))
        log_warning("image '%s/%s': cannot tell how long %.80s is fenced; see 'ceph osd blocklist "
                    "ls'",
                    image->options->pool, image->options->image, holder->address);
    else if (timegm(&expiry) < time(NULL) + FENCE_SECONDS / 2)
        log_warning("image '%s/%s': %.80s was blocklisted before, so its fence ends early, at %s; "
                    "see to it that the daemon on host '%.64s' is dead by then",
                    image->options->pool, image->options->image, holder->address, until,
                    host_of(holder));
}

static int fence(struct image *image, const struct holder *holder, struct error *error)
{
    const char *nonce = strrchr(holder->address, '/');

    /* That would shut out a whole host. */
    if (!nonce || strcmp(nonce, "/0") == 0)
        return fail(error, -EBUSY, "it is locked by %.80s, which is not one client's address",
                    holder->address);
    int rc = ceph.rados_blocklist_add(image->cluster->rados, holder->address, FENCE_SECONDS);
    if (rc < 0)
        return fail(error, rc,
                    "cannot blocklist its last user, %.80s; the Ceph user needs the capability "
                    "mon 'profile rbd'",
                    holder->address);
    log_info("image '%s/%s': its last user, %.80s on host '%.64s', is fenced", image->options->pool,
             image->options->image, holder->address, host_of(holder));
    check_expiry(image, holder);
    return catch_up(image, error);
}

/* Or the first write would wait for librbd to find the holder dead, and to blocklist it again. */
static void break_librbd_lock(struct image *image, const struct holder *fenced)
{
    struct holders *holders = must_alloc(sizeof(*holders));
    struct error ignored;

    list_holders(image, LIBRBD_LOCK, holders, &ignored);
    for (const struct holder *holder = holders->list; holder < holders->list + holders->count;
         holder++)
        if (id_of(holder) == id_of(fenced) && strncmp(holder->cookie, "auto ", 5) == 0)
            ceph.rados_break_lock(image->pool, image->header, LIBRBD_LOCK, holder->client,
                                  holder->cookie);
    free(holders);
}

static int evict_one(struct image *image, const char *name, const struct holder *holder,
                     enum kinship kinship, struct error *error)
{
    int rc = kinship == PAST_SIBLING ? 0 : fence(image, holder, error);

    if (rc < 0)
        return rc;
    if (kinship != PAST_SIBLING)
        break_librbd_lock(image, holder);
    /* It holds the turn too, if it died at work. That then needs no second fence. */
    if (strcmp(name, OPEN_LOCK) == 0)
        ceph.rados_break_lock(image->pool, image->header, TURN_LOCK, holder->client,
                              holder->cookie);
    rc = ceph.rados_break_lock(image->pool, image->header, name, holder->client, holder->cookie);
    return rc < 0 && rc != -ENOENT ? fail(error, rc, "cannot break its lock %s", name) : 0;
}

/* Takes the lock from all its holders, or from none if one of them is alive. */
static int evict(struct image *image, const char *name, bool strangers_too, struct error *error)
{
    struct holders *holders = must_alloc(sizeof(*holders));
    enum kinship kinships[HOLDERS_MAX];
    bool spared[HOLDERS_MAX] = {0};
    int rc = list_holders(image, name, holders, error);

    for (unsigned i = 0; i < holders->count && rc == 0; i++) {
        kinships[i] = kinship_of(image, &holders->list[i]);
        spared[i] = kinships[i] == OURSELVES || (kinships[i] == STRANGER && !strangers_too);
        if (!spared[i])
            rc = check_gone(image, name, &holders->list[i], kinships[i], error);
    }
    for (unsigned i = 0; i < holders->count && rc == 0; i++)
        if (!spared[i])
            rc = evict_one(image, name, &holders->list[i], kinships[i], error);
    free(holders);
    return rc;
}

static int take(struct image *image, const char *name, bool shared, struct error *error)
{
    for (unsigned i = 0; i < TRIES; i++) {
        int rc = shared ? ceph.rados_lock_shared(image->pool, image->header, name, image->cookie,
                                                 TAG, "", NULL, 0)
                        : ceph.rados_lock_exclusive(image->pool, image->header, name, image->cookie,
                                                    "", NULL, 0);

        if (rc == 0 || rc == -EEXIST)
            return 0;
        if (rc != -EBUSY)
            return fail(error, rc, "cannot take its lock %s", name);
        if ((rc = evict(image, name, true, error)) < 0)
            return rc;
    }
    return fail(error, -EBUSY, "other daemons keep taking its lock %s", name);
}

int lock_open(struct image *image, struct error *error)
{
    bool shared = image->options->shared;
    int rc = shared ? evict(image, OPEN_LOCK, false, error) : 0;

    if (rc < 0 || (rc = take(image, OPEN_LOCK, shared, error)) < 0)
        return rc;
    image->has_open_lock = true;
    image->has_turn = false;
    /* Another daemon may have fenced the last user just now, and then died. */
    return catch_up(image, error);
}

int lock_turn(struct image *image, struct error *error)
{
    int rc = take(image, TURN_LOCK, false, error);

    /* As in lock_open(). After a failure, the next try finds that the lock is ours. */
    if (rc == 0)
        rc = catch_up(image, error);
    image->has_turn = rc == 0;
    return rc;
}

static int check_kept(struct image *image, const char *name, struct error *error)
{
    struct holders *holders = must_alloc(sizeof(*holders));
    int rc = list_holders(image, name, holders, error);
    bool kept = false;

    for (unsigned i = 0; i < holders->count; i++)
        kept |= strcmp(holders->list[i].cookie, image->cookie) == 0;
    free(holders);
    return rc < 0 || kept ? rc : fail(error, -ESTALE, "another daemon has taken it over");
}

int lock_check_kept(struct image *image, struct error *error)
{
    int rc = image->has_open_lock ? check_kept(image, OPEN_LOCK, error) : 0;

    return rc == 0 && image->has_turn ? check_kept(image, TURN_LOCK, error) : rc;
}

/*
 * If we kept librbd's lock and fell silent, the next writer's librbd would blocklist us, for an
 * hour. No fence could then make that longer, for any image of our connection.
 */
void lock_release_librbd(struct image *image)
{
    /* This fails if we do not hold it. */
    ceph.rbd_lock_release(image->handle);
}

void lock_release_turn(struct image *image)
{
    lock_release_librbd(image);
    /* This fails only if we are blocklisted, and then we no longer count as alive. */
    ceph.rados_unlock(image->pool, image->header, TURN_LOCK, image->cookie);
    image->has_turn = false;
}

void lock_release_all(struct image *image)
{
    if (image->has_turn)
        lock_release_turn(image);
    if (image->has_open_lock)
        ceph.rados_unlock(image->pool, image->header, OPEN_LOCK, image->cookie);
    image->has_open_lock = false;
}
