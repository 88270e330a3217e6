/* Attachments, and the lists of probes that hits walk. */
#include <errno.h>
#include <string.h>

#include "grace.h"
#include "registry.h"

struct attachment {
    struct attachment *next;
    char *name;
    char *format; /* null takes any */
    mark_probe *probe;
    void *data;
    struct link *links;
};

static struct attachment *attachments; /* oldest first */
static struct attachment *retired;     /* unlinked, and to be freed after the next grace period */
static struct channel *channels;

#define EACH_ENTRY(module, entry) \
    for (const struct entry *entry = module->entries; entry < module->entries + module->entry_count; entry++)

static bool same_text(const char *one, const char *other)
{
    return one && other ? strcmp(one, other) == 0 : one == other;
}

static const char *sole_format(const struct entry *entry)
{
    return entry->formats_differ ? NULL : entry->format;
}

static bool accepts(const struct attachment *attachment, const struct entry *entry)
{
    return !attachment->format || same_text(attachment->format, sole_format(entry));
}

static struct channel *channel_for(const struct entry *entry)
{
    const char *format = sole_format(entry);
    struct channel *channel;

    for (channel = channels; channel; channel = channel->next)
        if (same_text(channel->name, entry->name) && same_text(channel->format, format))
            return channel;
    if (!(channel = markpatch_allocate(sizeof *channel)))
        return NULL;
    if (!(channel->name = markpatch_copy_text(entry->name)) ||
        (format && !(channel->format = markpatch_copy_text(format)))) {
        markpatch_release(channel->name);
        markpatch_release(channel);
        return NULL;
    }
    channel->next = channels;
    return channels = channel;
}

static int add_link(struct attachment *attachment, struct channel *channel)
{
    struct link *link, **end = &channel->first;

    for (link = attachment->links; link; link = link->sibling)
        if (link->channel == channel)
            return 0;
    if (!(link = markpatch_allocate(sizeof *link)))
        return -ENOMEM;
    *link = (struct link){NULL, attachment->probe, attachment->data, channel, attachment->links};
    attachment->links = link;
    while (*end)
        end = &(*end)->next;
    /* Pairs with follow in hit.c: a hit that sees the link sees its fields and the probe's data. */
    __atomic_store_n(end, link, __ATOMIC_SEQ_CST);
    return 0;
}

/* The link keeps its `next`, for hits that are on it now. */
static void remove_link(struct link *link)
{
    struct link **at = &link->channel->first;

    while (*at != link)
        at = &(*at)->next;
    /* Pairs with follow in hit.c, and comes before await_reader's load of each reader's state. */
    __atomic_store_n(at, link->next, __ATOMIC_SEQ_CST);
}

static void unhook_unused(const char *name)
{
    for (const struct module *module = markpatch_modules; module; module = module->next)
        EACH_ENTRY(module, entry) {
            const struct channel *channel = __atomic_load_n(&entry->marker->hook_data, __ATOMIC_RELAXED);

            if (channel && !channel->first && same_text(entry->name, name))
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

static void retire(struct attachment *attachment)
{
    for (struct link *link = attachment->links; link; link = link->sibling)
        remove_link(link);
    unhook_unused(attachment->name);
    attachment->next = retired;
    retired = attachment;
}

/* Called with the lock held once. */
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
    struct channel *channel = channel_for(entry);

    return channel ? markpatch_hook_entry(module, entry, channel) : -ENOMEM;
}

/* Every site is switched before any link is added, so a refusal never calls the probe. */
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
                    result = step == HOOK ? hook(module, entry) : add_link(attachment, channel_for(entry));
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
                (hook(module, entry) < 0 || add_link(attachment, channel_for(entry)) < 0))
                unhook_unused(entry->name);
    if (attachments)
        markpatch_sync_threads();
}

/* Where the attachment is in the list, or else the list's end. */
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

/* It waits even if nothing matched: another thread may have just detached the same probes. */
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
