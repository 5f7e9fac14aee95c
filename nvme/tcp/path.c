#include "nvme/tcp/path.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <uuid/uuid.h>

#include "base/host_id.h"

#define UUID_NQN "nqn.2014-08.org.nvmexpress:uuid:"

static int parse_address(const char *what, int family, const char *host, const char *port,
                         union nvme_tcp_address *address, char text[NVME_TCP_HOST_BYTES],
                         struct error *error)
{
    struct addrinfo *found, hints = {AI_NUMERICHOST | AI_NUMERICSERV, family, SOCK_STREAM};
    size_t length = strlen(host);
    char bare[NVME_TCP_HOST_BYTES];
    bool bracketed = length > 2 && host[0] == '[' && host[length - 1] == ']';

    snprintf(bare, sizeof(bare), "%.*s", (int)length - 2 * bracketed, host + bracketed);
    if (length >= sizeof(bare) || getaddrinfo(bare, port, &hints, &found) != 0)
        return fail(error, -EINVAL, "'%s' must be an %s address in numbers, not '%.80s'", what,
                    family == AF_INET    ? "IPv4"
                    : family == AF_INET6 ? "IPv6"
                                         : "IPv4 or IPv6",
                    host);
    memcpy(address, found->ai_addr, found->ai_addrlen);
    getnameinfo(found->ai_addr, found->ai_addrlen, text, NVME_TCP_HOST_BYTES, NULL, 0,
                NI_NUMERICHOST);
    freeaddrinfo(found);
    return 0;
}

int nvme_tcp_path_parse(const char *family, const char *host, const char *port, const char *source,
                        struct nvme_tcp_path *path, struct error *error)
{
    int domain = !family || !*family               ? AF_UNSPEC
                 : strcasecmp(family, "ipv4") == 0 ? AF_INET
                 : strcasecmp(family, "ipv6") == 0 ? AF_INET6
                                                   : -1;
    unsigned long number = port[strspn(port, "0123456789")] ? 0 : strtoul(port, NULL, 10);
    int rc;

    *path = (struct nvme_tcp_path){0};
    if (domain < 0)
        return fail(error, -EINVAL, "'adrfam' must be IPv4 or IPv6, not '%.40s'", family);
    if (number == 0 || number > UINT16_MAX)
        return fail(error, -EINVAL, "'trsvcid' must be a port from 1 to 65535, not '%.40s'", port);
    snprintf(path->port, sizeof(path->port), "%u", (uint16_t)number);
    if ((rc = parse_address("traddr", domain, host, path->port, &path->target, path->host, error)) <
        0)
        return rc;
    domain = path->target.any.sa_family;
    snprintf(path->title, sizeof(path->title), domain == AF_INET6 ? "[%s]:%s" : "%s:%s", path->host,
             path->port);
    return source && *source ? parse_address("hostaddr", domain, source, "0", &path->source,
                                             path->source_host, error)
                             : 0;
}

bool nvme_tcp_path_equals(const struct nvme_tcp_path *a, const struct nvme_tcp_path *b)
{
    return strcmp(a->title, b->title) == 0 && strcmp(a->source_host, b->source_host) == 0;
}

const char *nvme_tcp_path_family(const struct nvme_tcp_path *path)
{
    return path->target.any.sa_family == AF_INET6 ? "IPv6" : "IPv4";
}

int nvme_nqn_parse(const char *what, const char *text, char nqn[NVME_NQN_BYTES],
                   struct error *error)
{
    size_t length = 0;

    while (text[length] > ' ' && text[length] <= '~')
        length++;
    if (!length || text[length] || length >= NVME_NQN_BYTES)
        return fail(error, -EINVAL,
                    "'%s' must be an NQN such as nqn.2026-01.com.example:name, of at most %d ASCII "
                    "characters with no space",
                    what, NVME_NQN_BYTES - 1);
    memcpy(nqn, text, length + 1);
    return 0;
}

static void hash_to_uuid(const char *text, uuid_t uuid)
{
    uuid_generate_sha1(uuid, *uuid_get_template("oid"), text, strlen(text));
}

void nvme_default_host_nqn(char nqn[NVME_NQN_BYTES])
{
    char line[2 * NVME_NQN_BYTES], id[HOST_ID_BYTES];
    struct error ignored;
    uuid_t uuid;

    if (read_line("/etc/nvme/hostnqn", line, sizeof(line)) == 0) {
        char *start = strstr(line, "nqn.") ?: line;

        start[strcspn(start, " \t\r")] = '\0';
        if (nvme_nqn_parse("hostnqn", start, nqn, &ignored) == 0)
            return;
    }
    /* The machine's id is not to be shown on a network as it is. */
    snprintf(line, sizeof(line), "ringway host %s", host_id(id));
    hash_to_uuid(line, uuid);
    uuid_unparse_lower(uuid, stpcpy(nqn, UUID_NQN));
}

void nvme_host_identifier(const char *nqn, uint8_t identifier[16])
{
    if (strncmp(nqn, UUID_NQN, strlen(UUID_NQN)) != 0 ||
        uuid_parse(nqn + strlen(UUID_NQN), identifier) < 0)
        hash_to_uuid(nqn, identifier);
}
