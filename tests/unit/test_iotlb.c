#include <stdlib.h>

#include "tests/unit/support/unit.h"
#include "vhost/ring/iotlb.h"

#define ADDRESSES 64

/* Against a table with an entry for each address, at the bottom and the top of the space. */
static void any_changes_give_the_translations_of_a_plain_array(void **state)
{
    for (uint64_t base = 0;; base = -(uint64_t)ADDRESSES) {
        struct iotlb_entry model[ADDRESSES] = {0};
        struct iotlb *table = must_alloc(sizeof(*table));

        for (unsigned round = 0; round < 2000; round++) {
            unsigned first = random() % ADDRESSES, last = first + random() % (ADDRESSES - first);
            struct iotlb_entry range = {base + first, base + last, 1000 * (random() % 2) + first,
                                        random() % 4};
            struct iotlb *next = iotlb_with(table, range);

            free(table);
            table = next;
            assert_int_equal(iotlb_overlaps(table, range.first, range.last), !!range.permissions);
            assert_int_equal(iotlb_contains(table, range), !!range.permissions);
            for (unsigned i = first; i <= last; i++)
                model[i] = (struct iotlb_entry){0, 0, range.front_end_address + i - first,
                                                range.permissions};

            for (unsigned i = 0; i < ADDRESSES; i++) {
                struct iotlb_miss access = {base + i, random() % 2};
                uint64_t bytes = UINT64_MAX, place, run = 1;
                bool allowed = model[i].permissions & (access.writable ? IOTLB_WRITE : IOTLB_READ);

                assert_int_equal(iotlb_translate(table, access, &bytes, &place), allowed);
                if (!allowed)
                    continue;
                while (i + run < ADDRESSES && model[i + run].permissions == model[i].permissions &&
                       model[i + run].front_end_address == place + run)
                    run++;
                assert_int_equal(place, model[i].front_end_address);
                assert_int_equal(bytes, run);
            }
        }
        free(table);
        if (base)
            break;
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_changes_give_the_translations_of_a_plain_array),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
