#include "base/name.h"

#include <string.h>

static const char *find_fault(const char *name)
{
    if (!name[0])
        return "it is empty";
    if (strlen(name) >= NAME_BYTES)
        return "it is too long: the limit is 127 bytes";
    if (strchr(name, '/'))
        return "it contains a slash";
    if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return "it names a folder";
    for (const char *c = name; *c; c++)
        if ((unsigned char)*c < ' ' || *c == 0x7f)
            return "it contains a control character";
    return NULL;
}

int name_check(const char *what, const char *name, struct error *error)
{
    const char *fault = find_fault(name);

    return fault ? fail(error, -EINVAL, "'%.140s' cannot be a %s name: %s", name, what, fault) : 0;
}
