/* Replaces one instruction in code that other threads may be running. */
#include <elf.h>
#include <errno.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "../shared/machine.h"
#include "registry.h"

/* Returns the protection flag that the dynamic loader gives a module with landing pads, which mprotect would drop. */
static int guard_flag(const struct markpatch_loaded *loaded)
{
#ifdef MACHINE_GUARD_PROTECTION
    enum { property_segment = 0x6474e553, header_words = 4 };

    for (unsigned index = 0; index < loaded->segment_count; index++) {
        const struct markpatch_segment *segment = &loaded->segments[index];
        const uint32_t *words = (const uint32_t *)(loaded->bias + segment->address);

        if (segment->type != property_segment || !(getauxval(AT_HWCAP2) & MACHINE_GUARD_HWCAP2))
            continue;
        for (size_t at = header_words; at + 3 <= segment->size / 4; at += 2 + ((size_t)words[at + 1] + 7) / 8 * 2)
            if (words[at] == MACHINE_GUARD_PROPERTY)
                return words[at + 2] & 1 ? MACHINE_GUARD_PROTECTION : 0;
    }
#else
    (void)loaded;
#endif
    return 0;
}

/* Stores an instruction. The store is volatile, because ThreadSanitizer always instruments an atomic one, and faults on
 * one to code. */
static __attribute__((no_sanitize("address", "thread"))) void store(uintptr_t address, size_t size, uint32_t value)
{
    /* Pairs with MARK__ACQUIRE on the call path. */
    __atomic_thread_fence(__ATOMIC_RELEASE);
    if (size == 1)
        *(volatile uint8_t *)address = (uint8_t)value;
    else if (size == 2)
        *(volatile uint16_t *)address = (uint16_t)value;
    else
        *(volatile uint32_t *)address = value;
}

/* Replaces an instruction, and returns 0 or -errno. If it is no longer `old`, nothing is written, and the caller reads
 * the site again. */
int markpatch_write_code(const struct markpatch_loaded *loaded, uintptr_t address, size_t size, uint32_t old,
                         uint32_t new)
{
    const struct markpatch_segment *segment = markpatch_segment_at(loaded, address, size, PF_X);
    size_t page_size = getauxval(AT_PAGESZ);
    void *page = (void *)(address & -page_size);
    int usual = PROT_READ | PROT_EXEC | guard_flag(loaded) | (segment->flags & PF_W ? PROT_WRITE : 0);

    if (mprotect(page, page_size, usual | PROT_WRITE) != 0)
        return errno == ENOMEM ? -ENOMEM : -EACCES;
    if (memcmp((void *)address, &old, size) == 0) {
        store(address, size, new);
        __builtin___clear_cache((char *)address, (char *)address + size);
    }
    mprotect(page, page_size, usual); /* if this fails the site is switched all the same */
    return 0;
}
