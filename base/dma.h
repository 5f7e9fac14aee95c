/* Memory that a device can transfer to and from. Any thread but a reactor. */
#pragma once

#include "base/util.h"

/* Zeroed and page-aligned. NULL when there is none. */
void *dma_alloc(size_t bytes);
void dma_free(void *memory, size_t bytes);
