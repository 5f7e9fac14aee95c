/* libnbd parses URIs. This refuses those that it would take, but that are unsafe to keep or show.
 */
#include <string.h>

#include "bdev/backends/nbd.h"

static bool has_password(const char *authority)
{
    const char *at = memrchr(authority, '@', strcspn(authority, "/?#"));

    return at &&
           (memchr(authority, ':', at - authority) || memmem(authority, at - authority, "%3A", 3) ||
            memmem(authority, at - authority, "%3a", 3));
}

static bool starts_with(const char *text, const char *start)
{
    return strncasecmp(text, start, strlen(start)) == 0;
}

static int check_parameter(const char *parameter, bool tls, struct error *error)
{
    static const char *const keys[] = {"socket=", "tls-certificates=", "tls-psk-file="};

    for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
        size_t length = strlen(keys[i]);

        if (strncmp(parameter, keys[i], length) != 0)
            continue;
        if (!tls && starts_with(parameter, "tls"))
            return fail(error, -EINVAL,
                        "'uri' has TLS settings, but would connect without TLS; start it with "
                        "nbds:// or nbds+unix://");
        if (parameter[length] != '/' && !starts_with(parameter + length, "%2F"))
            return fail(error, -EINVAL, "in 'uri', %s needs an absolute path", keys[i]);
        return 0;
    }
    return fail(error, -EINVAL,
                "'uri' has a parameter other than socket, tls-certificates and tls-psk-file");
}

int bdev_nbd_set_uri(struct nbd_options *options, const char *uri, struct error *error)
{
    static const char *const schemes[] = {"nbd://", "nbds://", "nbd+unix://", "nbds+unix://"};
    const char *authority = NULL;

    for (size_t i = 0; i < ARRAY_SIZE(schemes); i++)
        if (strncmp(uri, schemes[i], strlen(schemes[i])) == 0)
            authority = uri + strlen(schemes[i]);
    if (!authority)
        return fail(error, -EINVAL,
                    "'uri' is nbd://HOST[:PORT]/EXPORT or nbd+unix:///EXPORT?socket=PATH, with "
                    "nbds in place of nbd for TLS");
    if (strlen(uri) >= sizeof(options->uri))
        return fail(error, -EINVAL, "'uri' has at most %d bytes", NBD_URI_BYTES - 1);
    for (const unsigned char *at = (const unsigned char *)uri; *at; at++)
        if (*at <= ' ' || *at >= 0x7f || *at == '#')
            return fail(error, -EINVAL,
                        "'uri' has a space, a '#' or a character that is not plain ASCII; write "
                        "each such byte as %%XX");
    if (has_password(authority))
        return fail(error, -EINVAL,
                    "'uri' has a password, which NBD does not use; name a file of keys with "
                    "tls-psk-file");
    for (const char *at = strchr(uri, '?'); at; at = strpbrk(at + 1, "&;"))
        if (check_parameter(at + 1, starts_with(uri, "nbds"), error) < 0)
            return error->code;
    memcpy(options->uri, uri, strlen(uri) + 1);
    return 0;
}
