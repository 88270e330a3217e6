/* Makes the code that has been added to a process known to the unwinders in it.
 *
 * Every unwinder asks the C library which module holds an address, through _dl_find_object or dl_iterate_phdr. These
 * hooks run at the entries of those two. For an address in added code they give the answer themselves, and change
 * the arguments so that the function only returns success. For any other they do nothing.
 * markpatch/targets/process/unwinding/unwinders.py puts them in place, and code_image.py there writes what they read.
 */
#include "dispatcher.h"
#include "lookups.h"

enum { NEAR_ON_STACK = 1024 };   /* an unwinder's data for its callback lies this close to its stack pointer, */
enum { WORDS_TO_ADDRESS = 3 };   /* and has the address that it seeks among this many first words */

/* The start of glibc's struct dl_find_object. */
struct found_object {
    unsigned long long flags;
    uintptr_t start, end;
    const struct module_link *link;
    uintptr_t table, row_count;
};

/* A struct dl_phdr_info. A callback is told of the first four fields alone, so that libgcc caches nothing. */
struct module_info {
    uintptr_t bias;
    const char *name;
    uintptr_t headers;
    uint16_t header_count;
    unsigned long long loads, unloads;
    uintptr_t thread_module, thread_data;
};

typedef int module_callback(struct module_info *, size_t, void *);

/* Returns the head of the list of added code, which follows the marker of a hooked function. */
static struct lookup_state *state_of(struct markpatch_marker *marker)
{
    return (struct lookup_state *)((uintptr_t)marker + LOOKUP_STATE_OFFSET);
}

/* Returns whether an unwinder's address stands for one of the code's relays, and that relay is still in place. */
static bool has_relay_at(const struct added_code *code, uintptr_t address)
{
    typedef uint32_t __attribute__((may_alias, aligned(1))) unaligned;
    uintptr_t low = 0, high = code->relay_count;

    while (low < high) {
        const struct relay *middle = &code->relays[low + (high - low) / 2];

        if (middle->looked_up == address)
            return *(const unaligned *)middle->address == middle->first_bytes;
        if (middle->looked_up < address)
            low = (uintptr_t)(middle - code->relays) + 1;
        else
            high = (uintptr_t)(middle - code->relays);
    }
    return false;
}

/* Returns the added code at an address, or null. The tool links in new entries while every thread is stopped. */
static const struct added_code *code_at(struct markpatch_marker *marker, uintptr_t address)
{
    const struct added_code *code = state_of(marker)->first;

    while (code && address - code->start >= code->end - code->start && !has_relay_at(code, address))
        code = code->next;
    return code;
}

/* At the entry of _dl_find_object(address, result). */
void markpatch_find_object_hook(struct markpatch_marker *marker, struct hit *hit)
{
    uintptr_t *address = argument(hit, 0), *result = argument(hit, 1);
    const struct added_code *code = code_at(marker, *address);

    if (!code)
        return;
    *(struct found_object *)*result =
        (struct found_object){0, code->start, code->end, &code->link, code->table, code->row_count};
    *address = MARKPATCH_FOLLOW(uintptr_t, hit->site->point);
    *result = (uintptr_t)state_of(marker)->discarded;
}

/* Replaces a callback that has had its answer, so that dl_iterate_phdr returns that at the first module. */
static int return_data(struct module_info *info, size_t size, void *data)
{
    (void)info, (void)size;
    return (int)(uintptr_t)data;
}

/* At the entry of dl_iterate_phdr(callback, data). Only a callback that seeks an address in added code is shown that
 * code, so a program that lists its libraries sees no more than it did. */
void markpatch_iterate_hook(struct markpatch_marker *marker, struct hit *hit)
{
    uintptr_t *callback = argument(hit, 0), *data = argument(hit, 1);
    uintptr_t stack_pointer = (uintptr_t)hit->saved + hit->site->stack_pointer;

    if (*data - stack_pointer >= NEAR_ON_STACK || *data % sizeof(uintptr_t))
        return;
    for (unsigned index = 0; index < WORDS_TO_ADDRESS; index++) {
        const struct added_code *code = code_at(marker, ((const uintptr_t *)*data)[index]);
        struct module_info info;
        int result;

        if (!code)
            continue;
        info = (struct module_info){0, code->link.name, code->headers, (uint16_t)code->header_count, 0, 0, 0, 0};
        result = ((module_callback *)*callback)(&info, offsetof(struct module_info, loads), (void *)*data);
        if (result) {
            *callback = (uintptr_t)return_data;
            *data = (uintptr_t)result;
        }
        return;
    }
}

/* At the entry of libgcc's search_EIT_table(table, row_count, address), which is given the program's own table. */
void markpatch_search_index_hook(struct markpatch_marker *marker, struct hit *hit)
{
    const struct added_code *code = code_at(marker, *argument(hit, 2));

    if (!code)
        return;
    *argument(hit, 0) = code->table;
    *argument(hit, 1) = code->row_count;
}

/* gdb wants a function of its JIT interface to put a breakpoint on. Nothing calls it, as gdb attaches after us. */
void markpatch_debugger_hook(void)
{
}
