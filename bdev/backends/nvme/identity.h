/*
 * Which drive is meant, whatever its PCI address is after this boot. All of this runs with the
 * control lock.
 */
#pragma once

#include <uuid/uuid.h>

#include "nvme/pcie/controller.h"

/* It starts as all zeros. */
struct drive_identity {
    char serial[sizeof(((struct nvme_identity *)0)->serial)];
    unsigned count;
    struct namespace_identity {
        uint32_t nsid;
        uuid_t uuid; /* each of these two is all zeros if it has none */
        uint64_t eui64;
    } * namespaces;
};

/* Adds a namespace, in the place of any that has its number. */
void drive_identity_put(struct drive_identity *identity, struct namespace_identity ns);
void drive_identity_clear(struct drive_identity *identity);
struct namespace_identity namespace_identity_of(const struct nvme_geometry *geometry);

/* Returns whether it has another namespace under this one's number. */
bool drive_identity_excludes(const struct drive_identity *identity, struct namespace_identity ns);
/* The serial number must agree, and some namespace too if another has been replaced. */
bool drive_identity_matches(const struct drive_identity *wanted,
                            const struct drive_identity *found);

struct drive_search {
    const char *address;                 /* where to look first */
    const struct drive_identity *wanted; /* NULL: whatever is there */
    bool only_there;
    bool is_repeated; /* a drive is not opened, and so reset, again to see what is known already */
    int (*check_unused)(const char *address, struct error *error);
    unsigned quirks; /* this and `changed` are for nvme_controller_open() */
    void (*changed)(void);
};

int drive_search(const struct drive_search *search, struct nvme_controller **opened,
                 struct error *error);
/* Forgets what searches have seen. */
void drive_searches_forget(void);
