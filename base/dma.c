#include "base/dma.h"

void *dma_alloc(size_t bytes)
{
    return pages_alloc(bytes);
}

void dma_free(void *memory, size_t bytes)
{
    pages_free(memory, bytes);
}
