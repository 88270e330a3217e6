/* Tells other parts of the runtime of each marker as it is loaded. */
#include <errno.h>

#include "registry.h"

typedef void seen_function(const char *, const char *, struct markpatch_marker *, void *);

static struct watcher {
    struct watcher *next;
    seen_function *seen;
    void *context;
} *watchers;

static void tell(const struct watcher *watcher, const struct module *module)
{
    for (const struct entry *entry = module->entries; entry < module->entries + module->entry_count; entry++)
        watcher->seen(entry->name, entry->format ? entry->format : "", entry->marker, watcher->context);
}

void markpatch_tell_watchers(const struct module *module)
{
    for (const struct watcher *watcher = watchers; watcher; watcher = watcher->next)
        tell(watcher, module);
}

int markpatch_watch(seen_function *seen, void *context)
{
    struct watcher *watcher = markpatch_allocate(sizeof *watcher);

    if (!watcher)
        return -ENOMEM;
    markpatch_lock();
    *watcher = (struct watcher){watchers, seen, context};
    watchers = watcher;
    for (const struct module *module = markpatch_modules; module; module = module->next)
        tell(watcher, module);
    markpatch_unlock();
    return 0;
}

void markpatch_unwatch(seen_function *seen, void *context)
{
    markpatch_lock();
    for (struct watcher **at = &watchers, *watcher; (watcher = *at); at = &watcher->next)
        if (watcher->seen == seen && watcher->context == context) {
            *at = watcher->next;
            markpatch_release(watcher);
            break;
        }
    markpatch_unlock();
}
