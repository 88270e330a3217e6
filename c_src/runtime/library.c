/* Loads and unloads probe libraries.
 *
 * Only one thread is ever here: the one that starts the runtime, and then the control channel's.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "control.h"
#include "file_status.h"
#include "internal.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A probe library that we have loaded, with the addresses that it spans. */
static struct library {
    struct library *next;
    void *handle;
    struct link_map *map;
    uintptr_t start, end;
    char path[];
} *libraries;

/* Returns the pointer that leads to a library, or else the null pointer that ends the list. */
static struct library **find(const char *path)
{
    struct library **link = &libraries;

    while (*link && strcmp((*link)->path, path) != 0)
        link = &(*link)->next;
    return link;
}

static int is_mapped(const char *path)
{
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);

    if (handle)
        dlclose(handle);
    return handle != NULL;
}

/* A callback for dl_iterate_phdr that fills in a library's start and end. */
static int find_extent(struct dl_phdr_info *module, size_t size, void *context)
{
    struct library *library = context;

    (void)size;
    if (module->dlpi_addr != library->map->l_addr || strcmp(module->dlpi_name, library->map->l_name) != 0)
        return 0;
    library->start = UINTPTR_MAX;
    for (unsigned index = 0; index < module->dlpi_phnum; index++) {
        const ElfW(Phdr) *segment = &module->dlpi_phdr[index];
        uintptr_t start = module->dlpi_addr + segment->p_vaddr;

        if (segment->p_type == PT_LOAD && start < library->start)
            library->start = start;
        if (segment->p_type == PT_LOAD && start + segment->p_memsz > library->end)
            library->end = start + segment->p_memsz;
    }
    return 1;
}

/* Keeps the libraries that a probe library needs loaded for good. A probe may be in one of them, and nothing says
 * whether it is this library's or that of another with the same need. */
static void pin_dependencies(const struct library *library)
{
    uintptr_t names = 0;

    for (const ElfW(Dyn) *entry = library->map->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_STRTAB)
            names = entry->d_un.d_ptr;
    if (names < library->start) /* the dynamic linker does not relocate a read-only table */
        names += library->map->l_addr;
    for (const ElfW(Dyn) *entry = library->map->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_NEEDED)
            dlopen((const char *)(names + entry->d_un.d_val), RTLD_LAZY | RTLD_NOLOAD);
}

void markpatch_library_load(const char *path, struct control_reply *reply)
{
    struct library *library;
    file_status status;

    if (*find(path)) {
        markpatch_control_fail(reply, "%s is already loaded; unload it first", path);
        return;
    }
    if (status_of_path(path, &status) == 0 && !S_ISREG(status.st_mode)) { /* dlopen would wait on a FIFO */
        markpatch_control_fail(reply, "cannot load %s: it is not a regular file", path);
        return;
    }
    if (is_mapped(path)) {
        markpatch_control_fail(reply, "%s is already in the process, so its constructor would not run; load a copy",
                               path);
        return;
    }
    if (!(library = calloc(1, sizeof *library + strlen(path) + 1))) {
        markpatch_control_fail(reply, "cannot load %s: out of memory", path);
        return;
    }
    if (!(library->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
        const char *why = dlerror();

        if (strncmp(why, path, strlen(path)) == 0)
            markpatch_control_fail(reply, "cannot load %s", why);
        else
            markpatch_control_fail(reply, "cannot load %s: %s", path, why);
        free(library);
        return;
    }
    strcpy(library->path, path);
    dlinfo(library->handle, RTLD_DI_LINKMAP, &library->map);
    dl_iterate_phdr(find_extent, library);
    pin_dependencies(library);
    library->next = libraries;
    /* No load pairs with this: it keeps the list whole in the child if another thread forks now. */
    __atomic_store_n(&libraries, library, __ATOMIC_RELEASE);
}

static int holds(const struct library *library, uintptr_t address)
{
    return library->start <= address && address < library->end;
}

/* Returns whether an attachment's probe or data lies in a library. */
static int belongs_to(mark_probe *probe, void *data, void *library)
{
    return holds(library, (uintptr_t)probe) || holds(library, (uintptr_t)data);
}

void markpatch_library_unload(const char *path, struct control_reply *reply)
{
    struct library **link = find(path), *library = *link;
    int result;

    if (!library) {
        markpatch_control_fail(reply, "%s is not loaded; the probe libraries are:%s", path, libraries ? "" : " none");
        for (library = libraries; library; library = library->next) {
            size_t used = strlen(reply->text);

            snprintf(reply->text + used, sizeof reply->text - used, " %s", library->path);
        }
        return;
    }
    if ((result = markpatch_detach_matching(belongs_to, library)) < 0) {
        markpatch_control_fail(reply, "%s stays loaded: cannot detach its probes: %s", path, strerror(-result));
        return;
    }
    *link = library->next;
    dlclose(library->handle);
    free(library);
    if (is_mapped(path))
        snprintf(reply->text, sizeof reply->text,
                 "the probes of %s are detached, but it stays in memory: something else uses it, "
                 "or it was built with -z nodelete or without -fno-gnu-unique", path);
}
