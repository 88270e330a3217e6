/* Attaches and detaches probes, and keeps the lists of them that hits walk.
 *
 * An attachment is one call of mark_attach. It has a link in the list of each marker that it matches.
 */
#include <errno.h>
#include <string.h>

#include "grace.h"
#include "registry.h"

struct attachment {
    struct attachment *next;
    char *name;
    char *format; /* null accepts any format */
    mark_probe *probe;
    void *data;
    struct link *links;
};

static struct attachment *attachments; /* oldest first */
static struct attachment *retired;     /* unlinked, and to be freed after the next grace period */
static struct probe_list *lists;

#define EACH_ENTRY(module, entry) \
    for (const struct entry *entry = module->entries; entry < module->entries + module->entry_count; entry++)

static bool same_text(const char *one, const char *other)
{
    return one && other ? strcmp(one, other) == 0 : one == other;
}

/* Returns the marker's format, or null if its uses do not agree on one. */
static const char *sole_format(const struct entry *entry)
{
    return entry->formats_differ ? NULL : entry->format;
}

static bool accepts(const struct attachment *attachment, const struct entry *entry)
{
    return !attachment->format || same_text(attachment->format, sole_format(entry));
}

/* Returns the list for a marker's name and format, which is made on first use. Returns null if memory is short. */
static struct probe_list *list_for(const struct entry *entry)
{
    const char *format = sole_format(entry);
    struct probe_list *list;

    for (list = lists; list; list = list->next)
        if (same_text(list->name, entry->name) && same_text(list->format, format))
            return list;
    if (!(list = markpatch_allocate(sizeof *list)))
        return NULL;
    if (!(list->name = markpatch_copy_text(entry->name)) ||
        (format && !(list->format = markpatch_copy_text(format)))) {
        markpatch_release(list->name);
        markpatch_release(list);
        return NULL;
    }
    list->next = lists;
    return lists = list;
}

/* Appends an attachment's probe to a list, unless it is there already. Returns 0 or -errno. */
static int add_link(struct attachment *attachment, struct probe_list *list)
{
    struct link *link, **end = &list->first;

    for (link = attachment->links; link; link = link->sibling)
        if (link->list == list)
            return 0;
    if (!(link = markpatch_allocate(sizeof *link)))
        return -ENOMEM;
    *link = (struct link){NULL, attachment->probe, attachment->data, list, attachment->links};
    attachment->links = link;
    while (*end)
        end = &(*end)->next;
    /* Pairs with follow in hit.c: a hit that sees the link sees its fields and the probe's data. */
    __atomic_store_n(end, link, __ATOMIC_SEQ_CST);
    return 0;
}

/* Takes a link out of its list. The link keeps its `next`, for hits that are on it now. */
static void remove_link(struct link *link)
{
    struct link **at = &link->list->first;

    while (*at != link)
        at = &(*at)->next;
    /* Pairs with follow in hit.c, and comes before await_reader's load of each reader's state. */
    __atomic_store_n(at, link->next, __ATOMIC_SEQ_CST);
}

/* Unhooks the markers of this name that have no probe left. */
static void unhook_unused(const char *name)
{
    for (const struct module *module = markpatch_modules; module; module = module->next)
        EACH_ENTRY(module, entry) {
            const struct probe_list *list = __atomic_load_n(&entry->marker->hook_data, __ATOMIC_RELAXED);

            if (list && !list->first && same_text(entry->name, name))
                markpatch_unhook_entry(module, entry);
        }
}

static void free_attachments(struct attachment *attachment)
{
    for (struct attachment *next; attachment; attachment = next) {
        next = attachment->next;
        for (struct link *link = attachment->links, *sibling; link; link = sibling) {
            sibling = link->sibling;
            markpatch_release(link);
        }
        markpatch_release(attachment->name);
        markpatch_release(attachment->format);
        markpatch_release(attachment);
    }
}

/* Takes an attachment's probes out of their lists. Its memory is freed after the next grace period. */
static void retire(struct attachment *attachment)
{
    for (struct link *link = attachment->links; link; link = link->sibling)
        remove_link(link);
    unhook_unused(attachment->name);
    attachment->next = retired;
    retired = attachment;
}

/* Releases the lock, which must be held just once, waits for a grace period, and frees the retired attachments. */
static int unlock_and_wait(void)
{
    struct attachment *finished = retired;
    int error;

    retired = NULL;
    markpatch_unlock();
    error = markpatch_await_readers();
    if (!error)
        free_attachments(finished);
    return error;
}

static int hook(const struct module *module, const struct entry *entry)
{
    struct probe_list *list = list_for(entry);

    return list ? markpatch_hook_entry(module, entry, list) : -ENOMEM;
}

/* Attaches to the markers that are loaded now, and returns the number of their sites or -errno. Every site is switched
 * before any link is added, so a refusal never calls the probe. */
static int connect_loaded(struct attachment *attachment)
{
    enum { CHECK, HOOK, LINK };
    int sites = 0;

    for (int step = CHECK; step <= LINK; step++)
        for (const struct module *module = markpatch_modules; module; module = module->next)
            EACH_ENTRY(module, entry) {
                int result;

                if (!same_text(entry->name, attachment->name))
                    continue;
                if (step == CHECK)
                    result = accepts(attachment, entry) ? 0 : -EINVAL;
                else
                    result = step == HOOK ? hook(module, entry) : add_link(attachment, list_for(entry));
                if (result < 0)
                    return result;
                sites += result;
            }
    return sites;
}

void markpatch_attach_waiting(const struct module *module)
{
    for (struct attachment *attachment = attachments; attachment; attachment = attachment->next)
        EACH_ENTRY(module, entry)
            if (same_text(entry->name, attachment->name) && accepts(attachment, entry) &&
                (hook(module, entry) < 0 || add_link(attachment, list_for(entry)) < 0))
                unhook_unused(entry->name);
    if (attachments)
        markpatch_sync_threads();
}

/* Returns the pointer that leads to an attachment, or else the null pointer that ends the list. */
static struct attachment **find(const char *name, mark_probe *probe, void *data)
{
    struct attachment **at = &attachments;

    while (*at && !((*at)->probe == probe && (*at)->data == data && same_text((*at)->name, name)))
        at = &(*at)->next;
    return at;
}

static int attach(const char *name, const char *format, mark_probe *probe, void *data)
{
    struct attachment **end = find(name, probe, data), *attachment;
    int result = -ENOMEM;

    if (*end)
        return -EEXIST;
    if (!(attachment = markpatch_allocate(sizeof *attachment)))
        return -ENOMEM;
    *attachment = (struct attachment){.name = markpatch_copy_text(name), .probe = probe, .data = data};
    if (format)
        attachment->format = markpatch_copy_text(format);
    if (attachment->name && (attachment->format || !format))
        result = connect_loaded(attachment);
    if (result >= 0) {
        *end = attachment;
    } else if (attachment->links) {
        retire(attachment);
    } else {
        unhook_unused(name);
        free_attachments(attachment);
    }
    return result;
}

/* Returns whether this thread can wait for a grace period without waiting for itself. */
static bool may_wait(void)
{
    return !markpatch_in_probe() && !markpatch_holds_lock();
}

int markpatch_attach(const char *name, const char *format, mark_probe *probe, void *data)
{
    bool can_wait = may_wait();
    int result;

    markpatch_lock();
    result = attach(name, format, probe, data);
    if (retired && can_wait)
        unlock_and_wait();
    else
        markpatch_unlock();
    if (result > 0)
        markpatch_sync_threads();
    return result;
}

static void detach(struct attachment **at)
{
    struct attachment *attachment = *at;

    *at = attachment->next;
    retire(attachment);
}

int markpatch_detach(const char *name, mark_probe *probe, void *data)
{
    struct attachment **at;

    if (!may_wait())
        return -EDEADLK;
    markpatch_lock();
    at = find(name, probe, data);
    if (!*at) {
        markpatch_unlock();
        return -ENOENT;
    }
    detach(at);
    return unlock_and_wait();
}

/* This waits even if nothing matched, since another thread may have just detached the same probes. */
int markpatch_detach_matching(int (*matches)(mark_probe *probe, void *data, void *context), void *context)
{
    int count = 0, error;

    if (!may_wait())
        return -EDEADLK;
    markpatch_lock();
    for (struct attachment **at = &attachments; *at;) {
        if (matches((*at)->probe, (*at)->data, context)) {
            detach(at);
            count++;
        } else {
            at = &(*at)->next;
        }
    }
    error = unlock_and_wait();
    return error ? error : count;
}
