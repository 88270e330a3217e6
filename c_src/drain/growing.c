/* Frees a buffer of growing.h that Python owns. */
#include "growing.h"

DRAIN_PUBLIC void drain_free_growing(struct growing *buffer)
{
    free(buffer->data);
    *buffer = (struct growing){0};
}
