#include "target/spdk/identity.h"

#include <string.h>

#include "bdev/lvol.h"
#include "target/spdk/adapter.h"

bool spdk_identity_is_default(const struct bdev *bdev)
{
    struct label label;

    if (spdk_settings.identity != IDENTITY_BY_ORIGIN)
        return spdk_settings.identity == IDENTITY_SPDK;
    return bdev->ops == &lvol_ops &&
           labels_find(&lvol_of(bdev)->record.labels, SPDK_LABEL_KEY, &label) &&
           strcmp(label.value, SPDK_LABEL_VALUE) == 0;
}

int spdk_identity_choose(const struct bdev *bdev, const char *given, bool is_record, bool *is_spdk,
                         struct error *error)
{
    if (given && strcmp(given, "spdk") != 0 && strcmp(given, "ringway") != 0)
        return fail(error, -EINVAL, "'identity' is 'ringway' or 'spdk', not '%.40s'", given);
    *is_spdk = given ? strcmp(given, "spdk") == 0 : !is_record && spdk_identity_is_default(bdev);
    return 0;
}
