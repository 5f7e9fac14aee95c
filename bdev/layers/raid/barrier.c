/* Alone in its file, so that the simulator can link one that leaves a chosen barrier out. */
#include "bdev/layers/raid/mirror.h"

bool mirror_needs_barrier(enum mirror_barrier barrier)
{
    return true;
}
