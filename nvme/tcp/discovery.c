#include "nvme/tcp/discovery.h"

#include <stdlib.h>
#include <string.h>

#define READ_TRIES 10
#define ENTRIES_A_PAGE (NVME_PAGE / sizeof(union nvme_discovery_entry))

/* A field is padded with spaces or zeros, and need not end in either. */
static const char *text_of(const char *field, size_t bytes, char *text)
{
    bytes = strnlen(field, bytes);
    while (bytes && field[bytes - 1] == ' ')
        bytes--;
    *(char *)mempcpy(text, field, bytes) = '\0';
    return text;
}

bool nvme_tcp_take_offer(const union nvme_discovery_entry *entry, const struct nvme_tcp_path *asked,
                         struct nvme_tcp_offer *offer)
{
    char nqn[sizeof(entry->nqn) + 1], address[sizeof(entry->address) + 1];
    char port[sizeof(entry->port) + 1];
    const char *host = text_of(entry->address, sizeof(entry->address), address);
    struct error ignored;

    /* A target that listens on all of its addresses may say just that. */
    if (strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0)
        host = asked->host;
    offer->needs_tls = NVME_SECURE_CHANNEL_REQUIRED(entry->requirements);
    return entry->transport == NVME_TRANSPORT_TCP && entry->subsystem_type == NVME_SUBSYSTEM_NVM &&
           nvme_nqn_parse("subnqn", text_of(entry->nqn, sizeof(entry->nqn), nqn), offer->nqn,
                          &ignored) == 0 &&
           nvme_tcp_path_parse(NULL, host, text_of(entry->port, sizeof(entry->port), port), NULL,
                               &offer->path, &ignored) == 0;
}

static int read_part(struct nvme_tcp_association *association, uint64_t offset, void *to,
                     size_t bytes, struct error *error)
{
    return nvme_tcp_check(association,
                          nvme_tcp_read_log(association, NVME_LOG_DISCOVERY, 0, offset, to, bytes),
                          "reading the discovery log", error);
}

/* -EAGAIN if the log changed meanwhile. */
static int read_offers(struct nvme_tcp_association *association, struct nvme_tcp_offer *offers,
                       struct error *error)
{
    union nvme_discovery_entry entries[ENTRIES_A_PAGE];
    union nvme_discovery_header header, after;
    const char *title = association->path.title;
    int count = 0, rc = read_part(association, 0, &header, sizeof(header), error);

    if (rc < 0)
        return rc;
    if (header.format)
        return fail(error, -EPROTO, "target %s has a discovery log of an unknown format", title);
    if (header.count > NVME_TCP_OFFERS_MAX)
        return fail(error, -E2BIG, "target %s has %lu discovery entries, and the limit is %d",
                    title, header.count, NVME_TCP_OFFERS_MAX);
    for (unsigned first = 0; first < header.count; first += ENTRIES_A_PAGE) {
        unsigned here = MIN(header.count - first, ENTRIES_A_PAGE);

        if ((rc = read_part(association, sizeof(header) + first * sizeof(*entries), entries,
                            here * sizeof(*entries), error)) < 0)
            return rc;
        for (unsigned i = 0; i < here; i++)
            count += nvme_tcp_take_offer(&entries[i], &association->path, &offers[count]);
    }
    if ((rc = read_part(association, 0, &after, sizeof(after), error)) < 0)
        return rc;
    return after.generation == header.generation
               ? count
               : fail(error, -EAGAIN, "the discovery log of target %s keeps changing", title);
}

int nvme_tcp_discover(const struct nvme_tcp_path *path, const struct nvme_tcp_terms *terms,
                      struct nvme_tcp_waiter waiter, struct nvme_tcp_offer **offers,
                      struct error *error)
{
    struct nvme_tcp_association *association;
    struct nvme_tcp_terms own = *terms;

    strncpy(own.subsystem_nqn, NVME_DISCOVERY_NQN, sizeof(own.subsystem_nqn));

    int rc = nvme_tcp_associate(path, &own, waiter, &association, error);
    if (rc < 0)
        return rc;
    *offers = must_alloc(NVME_TCP_OFFERS_MAX * sizeof(**offers));
    rc = -EAGAIN;
    for (unsigned tries = 0; rc == -EAGAIN && tries < READ_TRIES; tries++)
        rc = read_offers(association, *offers, error);
    if (rc < 0)
        free(*offers);
    nvme_tcp_shut_down(association);
    nvme_tcp_dissociate(association);
    return rc;
}
