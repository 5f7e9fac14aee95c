/* In-flight records of both kinds, whole or damaged, and the requests that they bring back. */
#include "tests/fuzz/support/guest.h"

void fuzz_one(struct input *input)
{
    guest_run_blk(input, true);
}
