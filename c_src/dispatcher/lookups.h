/* The list of added code that the tool writes into a process, and that the hooks in lookups.c read. */
#ifndef MARKPATCH_LOOKUPS_H
#define MARKPATCH_LOOKUPS_H

#include <stdint.h>

/* A hooked lookup has LOOKUP_CONTROL_SIZE bytes of data: its marker, and at this offset a struct lookup_state. */
enum { LOOKUP_STATE_OFFSET = 64, LOOKUP_CONTROL_SIZE = 256 };

/* A long jump that has been put among a module's own code, at `address`. It counts only while its first four bytes
 * are there. `looked_up` is the address by which an unwinder asks for it. */
struct relay {
    uintptr_t looked_up, address, first_bytes;
};

/* The public start of glibc's struct link_map, which a caller of _dl_find_object may read. */
struct module_link {
    uintptr_t bias;
    const char *name;
    uintptr_t dynamic, next, previous;
};

/* One addition to a scratch region. It starts as a struct jit_code_entry of gdb's JIT interface. */
struct added_code {
    const struct added_code *next;
    uintptr_t for_debuggers[5];
    uintptr_t start, end;
    uintptr_t headers, header_count; /* program headers, as of a module that is loaded with no bias */
    uintptr_t table, row_count;      /* the rows are counted only where the table is not an .eh_frame_hdr */
    const struct relay *relays;      /* in order of address */
    uintptr_t relay_count;
    struct module_link link;
};

/* The head of the list, for one hooked lookup. It starts as gdb's struct jit_descriptor. */
struct lookup_state {
    uint32_t version, action;
    const struct added_code *changed, *first;
    _Alignas(8) unsigned char discarded[160]; /* _dl_find_object writes here once the hook has changed its arguments */
};

#endif
