/* Split and packed rings, descriptor chains and blk requests. */
#include "tests/fuzz/support/guest.h"

void fuzz_one(struct input *input)
{
    guest_run_blk(input, false);
}
