/* Appends to a struct growing (drain.h), a buffer that grows as it needs to. */
#ifndef MARKPATCH_GROWING_H
#define MARKPATCH_GROWING_H

#include <stdlib.h>

#include "drain.h"

/* Returns space for `size` bytes after what a buffer has, without adding them; or null if there is no memory. */
static inline void *space_after(struct growing *buffer, size_t size)
{
    if (buffer->capacity - buffer->size < size) {
        size_t capacity = 2 * (buffer->size + size);
        char *data = capacity > buffer->capacity ? realloc(buffer->data, capacity) : NULL;

        if (!data)
            return NULL;
        buffer->data = data;
        buffer->capacity = capacity;
    }
    return buffer->data + buffer->size;
}

/* Adds an item of `size` bytes, for the caller to fill in. Returns null if there is no memory. */
static inline void *append_item(struct growing *buffer, size_t size)
{
    void *item = space_after(buffer, size);

    if (item) {
        buffer->size += size;
        buffer->count++;
    }
    return item;
}

/* Adds a copy of an event, and returns that; or null if there is no memory. */
static inline struct event *append_event(struct growing *buffer, const struct event *event)
{
    struct event *copy = append_item(buffer, event->size);

    if (copy)
        copy_words(copy, event, event->size);
    return copy;
}

#endif
