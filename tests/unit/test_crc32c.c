#include "base/crc32c.h"
#include "tests/unit/support/unit.h"

static void known_values_match(void **state)
{
    static const uint8_t zeros[32];

    assert_int_equal(crc32c(0, "123456789", 9), 0xe3069283);
    assert_int_equal(crc32c(0, zeros, sizeof(zeros)), 0x8a9136aa);
    assert_int_equal(crc32c(0, "", 0), 0);
}

static void pieces_at_any_alignment_match_the_portable_code(void **state)
{
    uint8_t data[100];
    uint64_t seed = 1;

    for (size_t i = 0; i < sizeof(data); i++)
        data[i] = random_below(&seed, 256);
    for (size_t cut = 0; cut <= sizeof(data); cut++)
        assert_int_equal(crc32c(crc32c(0, data, cut), data + cut, sizeof(data) - cut),
                         crc32c_portable(0, data, sizeof(data)));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_values_match),
        cmocka_unit_test(pieces_at_any_alignment_match_the_portable_code),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
