#include "tests/unit/support/unit.h"

#include "bdev/core/bdev.h"

uint64_t fake_now;

static uint64_t read_fake_clock(void)
{
    return fake_now;
}

int bdevs_setup(void **state)
{
    fake_now = 0;
    reactors_start_manual(read_fake_clock);
    bdevs_start();
    return 0;
}

int bdevs_teardown(void **state)
{
    bdevs_stop();
    reactors_stop();
    return 0;
}
