/*
 * What a block device is, and what a back end or a layer provides. bdev/core/bdev.h has the
 * functions that register, find and open one.
 *
 * A bdev's fields are fixed while it is registered, except `size`, which can grow, and its lists.
 * Those need the control lock (base/control.h).
 */
#pragma once

#include <uuid/uuid.h>

#include "base/name.h"
#include "bdev/core/request.h"

/* The most bdevs in one stack. Requests set no limit; this one bounds the depth of recursion. */
#define BDEV_HEIGHTS 128
#define BDEV_SIZE_MAX BIT(60)
#define BDEVS_MAX 16384

struct bdev_extent;
struct bdev_finding;

/* All that a back end or a layer provides. */
struct bdev_ops {
    const char *kind;    /* "null" */
    const char *product; /* "Null disk" */
    /*
     * On a reactor. The request is in range, is not empty unless it is a flush, and keeps to the
     * bdev's limits. Every operation and BDEV_FUA must be served. Ends in bdev_complete() or
     * bdev_forward(), now or later.
     */
    void (*submit)(struct bdev *bdev, struct bdev_io *io);
    /* Frees the bdev, which has no users and no requests left. */
    void (*destroy)(struct bdev *bdev);
    /*
     * Optional. Raises `finding` for any trouble that requests would not show. Off the reactors,
     * without the control lock, and it must not wait.
     */
    void (*probe)(struct bdev *bdev, struct bdev_finding *finding);
    /* Optional. Serves bdev_extent(): shortens `extent`, which is in range, and sets its flags. */
    int (*extent)(struct bdev *bdev, struct bdev *since, uint64_t offset,
                  struct bdev_extent *extent);
    /*
     * Only for a layer whose children stand in for each other: whether it could serve on without
     * this one. Their troubles are not its own, and it gives them none of a guest's memory.
     */
    bool (*survives_without)(const struct bdev *bdev, const struct bdev *child);
    /*
     * Optional. Returns a value by which the storage tells versions of its contents apart, such as
     * the time of the last write, or 0. It runs off the reactors, and may block.
     */
    uint64_t (*stamp)(struct bdev *bdev);
};

/*
 * What `submit` can take. The splitter cuts up or bounces all else. 0 means no limit; alignments
 * and boundaries are powers of two, and byte counts are whole blocks.
 */
struct bdev_limits {
    uint32_t max_transfer_bytes; /* read, write */
    uint32_t max_segments;
    uint32_t address_alignment; /* of each segment; at most 4096 */
    uint32_t length_alignment;  /* of each segment; at most a block */
    uint32_t joint_alignment;   /* segments meet only at such addresses, as NVMe's PRPs do */
    uint32_t boundary_bytes;    /* no request crosses a multiple of this */
    uint64_t max_discard_bytes;
    uint64_t max_zeroes_bytes;
    uint32_t max_pieces; /* under way at once on a reactor */
    bool discards_cross_boundary;
    bool zeroes_by_writing; /* turn write-zeroes into writes */
    bool private_buffers;   /* it never sees a guest's memory, which can change under a request */
};

/* With whom a user can share a bdev. This is not a task's claim on a stack (base/control.h). */
enum bdev_claim {
    BDEV_CLAIM_EXCLUSIVE,
    BDEV_CLAIM_READ,   /* beside other readers */
    BDEV_CLAIM_SHARED, /* beside other writers that have asked to share it */
    BDEV_CLAIM_NONE,   /* beside anyone; such a user is listed in `passive_users`, not in `users` */
};

struct bdev_vms {
    /* How many are connected. It may wait a second, for one that has just gone. */
    unsigned (*count)(const struct bdev_vms *vms);
};

/* Whoever sends requests to a bdev: a controller, or a layer on top of it. */
struct bdev_user {
    const char *name; /* for messages: "controller 'vm1'" */
    enum bdev_claim claim;
    /* The bdev is going. Must end its requests and call bdev_close() before it returns. */
    void (*removed)(struct bdev_user *user);
    /* Optional. The bdev has grown. */
    void (*resized)(struct bdev_user *user);
    /* Optional. The VMs that reach the bdev through this user. */
    const struct bdev_vms *vms;
    /*
     * Optional; without it the bdev cannot be replaced (bdev/core/drain.h). `bdev` has changed. It
     * renews any copy of that pointer, which reactors may be reading, and must not wait for
     * requests.
     */
    void (*replaced)(struct bdev_user *user);
    /* This is set by a user that may open a bdev with `holds_ciphertext`. */
    bool for_ciphertext;

    struct bdev *bdev; /* set while it is open */
    TAILQ_ENTRY(bdev_user) link;
    int *awaited_fds; /* see bdev_user_update_deps() */
    unsigned awaited_fd_count;
};

/* An edge in the graph of bdevs. bdev/core/children.h has the rules. */
struct bdev_edge {
    struct bdev *parent, *child;
    TAILQ_ENTRY(bdev_edge) child_link, parent_link;
    LIST_ENTRY(bdev_edge) join_link;
};

struct bdev {
    /* Set by the creator before bdev_register(). Reactors read these. */
    const struct bdev_ops *ops;
    uint64_t size; /* whole blocks */
    uint32_t block_size;
    bool read_only;
    bool shared; /* another daemon may be writing to it */
    union {
        struct {
            bool on_volume;    /* a logical volume, or built on one */
            bool diverted;     /* drained or filtered; set by the core */
            bool shares_drive; /* it has `flows`; set by the core */
        };
        uint32_t off_quick_path; /* all three, so that one test covers them */
    };
    /* These four are set by bdev_register(), and are here to be in the first cache line. */
    struct bdev_qos *qos;     /* NULL until it is first given a rate limit */
    struct bdev_stats *stats; /* one for each reactor */
    bool has_limits, limits_buffers;
    uint8_t height;          /* 0 for a back end; a layer's is set by bdev_inherit() */
    const struct bdev *base; /* what a layer is built on; set by bdev_inherit() */
    struct bdev_limits limits;
    uint32_t physical_block_size; /* 0: the same as block_size */
    uint32_t discard_bytes;       /* the least that a discard frees; 0: a physical block */
    uint64_t numa_nodes;          /* a bit for the node that the drive is on; 0 when unknown */
    bool remote;                  /* see bdev/core/remote.h */
    bool leaves_no_orphans;       /* remote, but no write can land after its completion */
    bool on_fabric;               /* storage that other hosts can reach, or a split of it */
    bool over_fabric;             /* atomic: such storage is, or has been, anywhere under it */
    bool holds_ciphertext;  /* an encrypted volume: it is opened for no VM, and no other writer */
    bool is_cover;          /* an unlisted layer that goes by its base's name: bdev_shown() */
    char alias[NAME_BYTES]; /* a second name, with a slash, or empty: bdev_set_alias() */

    /* Set by bdev_register(). */
    bool was_opened, is_drained;
    struct splitter_share *shares; /* one for each reactor, with has_limits */
    struct share_flow *flows;      /* likewise, with a base: see bdev/core/qos/share.h */
    struct share_tally *tally;     /* for the flows of the bdevs that are built on it */
    struct bdev_watch *watch;      /* see bdev/core/health.h */
    char name[NAME_BYTES];
    uuid_t uuid;
    TAILQ_HEAD(bdev_users, bdev_user) users, passive_users;
    TAILQ_ENTRY(bdev) link;
    TAILQ_HEAD(, bdev_edge) children, parents;
    struct bdev_edge base_edge;
    unsigned levels_above, levels_below; /* the longest paths that it has ever had */
    uint64_t mark;                       /* for walks of the graph */
    struct bdev_pool *relay;             /* only deep in a stack: see bdev_relay_attach() */
    struct bdev_diversion *diversions;   /* one for each reactor, once it has been drained */

    /* A back end adds 1 before it uses a new connection, behind which there may be other data. */
    uint64_t renewals;
    /* A back end whose I/O can outlive the daemon sets the descriptor (base/fd_deps.h). Else 0. */
    int awaited_fd;
};

/* This lists all bdevs in order of creation, except that a layer comes after its children. */
extern TAILQ_HEAD(bdev_list, bdev) bdevs;
#define bdev_foreach(bdev) TAILQ_FOREACH (bdev, &bdevs, link)
#define bdev_foreach_child(edge, bdev) TAILQ_FOREACH (edge, &(bdev)->children, child_link)
#define bdev_foreach_parent(edge, bdev) TAILQ_FOREACH (edge, &(bdev)->parents, parent_link)

/* Returns the bdev that RPC calls name and report in this one's place. Any thread may call it. */
static inline const struct bdev *bdev_shown(const struct bdev *bdev)
{
    return bdev->is_cover ? load_acquire(&bdev->base) : bdev;
}

/* Returns the name to use in messages: the bdev's alias if it has one, or else its name. */
static inline const char *bdev_title(const struct bdev *bdev)
{
    bdev = bdev_shown(bdev);
    return bdev->alias[0] ? bdev->alias : bdev->name;
}

/* Returns the size in bytes, which may grow at any time. Any thread may call it. */
static inline uint64_t bdev_size(const struct bdev *bdev)
{
    return load_acquire(&bdev->size);
}
