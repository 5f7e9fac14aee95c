#include "base/size.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

const char *parse_digits(const char *text, uint64_t *value)
{
    char *end;

    if (!isdigit((unsigned char)*text))
        return NULL;
    errno = 0;
    *value = strtoull(text, &end, 10);
    return errno ? NULL : end;
}

int parse_size(const char *text, uint64_t *bytes)
{
    static const char units[] = "kmgt";
    const char *rest = parse_digits(text, bytes);

    if (!rest)
        return -EINVAL;
    if (!*rest)
        return 0;
    const char *unit = strchr(units, tolower((unsigned char)*rest));
    if (!unit || (rest[1] && strcasecmp(rest + 1, "ib") != 0))
        return -EINVAL;
    uint64_t scale = 1ULL << (10 * (unit - units + 1));
    return __builtin_mul_overflow(*bytes, scale, bytes) ? -EINVAL : 0;
}
