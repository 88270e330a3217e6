/* Allocates the runtime's own memory.
 *
 * The program's allocator is never called under the registry's lock. A fork takes that lock last,
 * when the allocator's fork handler may already hold its own, and the two would wait for each other.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "registry.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SANITIZED
#endif
#endif

#if defined(SANITIZED) || defined(__SANITIZE_ADDRESS__)

/* AddressSanitizer watches only the memory that it hands out. */
void *markpatch_allocate(size_t size)
{
    return calloc(1, size);
}

void markpatch_release(void *memory)
{
    free(memory);
}

#else

enum { SMALLEST = 32, CLASSES = 8, LARGEST = SMALLEST << (CLASSES - 1), SLAB = 64 << 10 };

/* This header precedes each allocation. A block of more than LARGEST bytes is a mapping of its own. */
struct block {
    _Alignas(16) size_t size;
    struct block *next_free;
};

/* LeakSanitizer defines this. Without it, that would not see that an attachment holds on to its probe's data. */
__attribute__((weak, visibility("default"))) void __lsan_register_root_region(const void *start, size_t size);

static struct block *free_blocks[CLASSES];
static char *slab;
static size_t slab_left;

static void *map(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    return memory == MAP_FAILED ? NULL : memory;
}

/* Returns the smallest size class that holds `size` bytes. */
static unsigned class_of(size_t size)
{
    unsigned class = 0;

    while ((size_t)SMALLEST << class < size)
        class++;
    return class;
}

/* Returns a zeroed block of a size class, or null. */
static struct block *take_small(unsigned class)
{
    struct block *block = free_blocks[class];
    size_t size = (size_t)SMALLEST << class;

    if (block) {
        free_blocks[class] = block->next_free;
        return memset(block, 0, size);
    }
    if (slab_left < size) {
        char *fresh = map(SLAB);

        if (!fresh)
            return NULL;
        if (__lsan_register_root_region)
            __lsan_register_root_region(fresh, SLAB);
        slab = fresh;
        slab_left = SLAB;
    }
    slab_left -= size;
    return (struct block *)(void *)(slab + slab_left);
}

void *markpatch_allocate(size_t size)
{
    struct block *block;

    if (__builtin_add_overflow(size, sizeof *block, &size))
        return NULL;
    markpatch_lock();
    block = size > LARGEST ? map(size) : take_small(class_of(size));
    markpatch_unlock();
    if (!block)
        return NULL;
    block->size = size;
    return block + 1;
}

void markpatch_release(void *memory)
{
    struct block *block;

    if (!memory)
        return;
    block = (struct block *)memory - 1;
    if (block->size > LARGEST) {
        munmap(block, block->size);
        return;
    }
    markpatch_lock();
    block->next_free = free_blocks[class_of(block->size)];
    free_blocks[class_of(block->size)] = block;
    markpatch_unlock();
}

#endif

char *markpatch_copy_text(const char *text)
{
    char *copy = markpatch_allocate(strlen(text) + 1);

    return copy ? strcpy(copy, text) : NULL;
}
