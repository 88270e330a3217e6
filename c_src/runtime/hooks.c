/* Hooks and unhooks one marker, sharing its sites with the tool, which may stop us at any
 * instruction and switch them. A site is on while either of us wants it. */
#include <errno.h>

#include "registry.h"

/* Stores in the marker's `wish` field whether the tool has it on. Once its sites can be on for our sake, they no longer
 * show that. */
static void record_tools_request(const struct module *module, const struct entry *entry)
{
    unsigned char unset = MARKPATCH_WISH_AS_SITES, wish = MARKPATCH_WISH_OFF;

    for (size_t index = 0; index < entry->record_count; index++)
        if (markpatch_read_site(&module->loaded, entry->records[index]) > SITE_OFF)
            wish = MARKPATCH_WISH_ON;
    /* Published by the store of hook. It fails if the tool has set the field meanwhile. */
    __atomic_compare_exchange_n(&entry->marker->wish, &unset, wish, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

/* Returns the state that a site should have, given who wants its marker on. */
static enum site_state wanted_state(struct markpatch_marker *marker, enum site_state now)
{
    /* These pair with the stores of the tool or a loader, and stay after our last write to a site. */
    if (__atomic_load_n(&marker->wish, __ATOMIC_SEQ_CST) == MARKPATCH_WISH_ON ||
        __atomic_load_n(&marker->call, __ATOMIC_SEQ_CST) != marker->idle)
        return now == SITE_INLINE ? SITE_INLINE : SITE_CALL;
    return __atomic_load_n(&marker->hook, __ATOMIC_RELAXED) ? SITE_CALL : SITE_OFF;
}

/* Brings a site to its wanted state, and returns that or -errno. It looks again after every write, since the tool may
 * have changed its request just before. */
static int update_site(const struct module *module, const struct entry *entry, const struct markpatch_record *record)
{
    for (;;) {
        int now = markpatch_read_site(&module->loaded, record), error;
        enum site_state wanted;

        if (now <= SITE_NONE)
            return now;
        wanted = wanted_state(entry->marker, (enum site_state)now);
        if ((int)wanted == now)
            return now;
        error = markpatch_write_site(&module->loaded, record, (enum site_state)now, wanted);
        if (error)
            return error;
    }
}

/* Makes the marker call the runtime, and returns 0 or -errno. A trace may put its own hook in the marker, or take it
 * out, between any two of these steps. */
static int put_hook(const struct module *module, const struct entry *entry, struct probe_list *list)
{
    struct markpatch_marker *marker = entry->marker;
    const struct probe_list *current = __atomic_load_n(&marker->hook_data, __ATOMIC_RELAXED);
    markpatch_hook *hook = __atomic_load_n(&marker->hook, __ATOMIC_SEQ_CST);

    if (__atomic_load_n(&marker->attached, __ATOMIC_RELAXED))
        return current->hook == markpatch_hit ? 0 : -EBUSY;
    if (hook && !__atomic_load_n(&marker->traces, __ATOMIC_SEQ_CST) && __atomic_load_n(&marker->hook, __ATOMIC_SEQ_CST))
        return -EBUSY; /* the hook is neither ours nor a trace's */
    record_tools_request(module, entry);
    list->hook = markpatch_hit;
    __atomic_store_n(&marker->hook_data, list, __ATOMIC_RELAXED);
    /* Pairs with the load in the tracing agent's markpatch_marker_hit. */
    __atomic_store_n(&marker->attached, 1, __ATOMIC_SEQ_CST);
    hook = NULL;
    /* Pairs with the acquire load in __markpatch1_fire, and comes before we read the sites. */
    __atomic_compare_exchange_n(&marker->hook, &hook, markpatch_hit, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    return 0;
}

/* Hooks a marker and switches its sites on. Returns the number of sites, or -errno, after which the caller unhooks
 * unless other probes remain. */
int markpatch_hook_entry(const struct module *module, const struct entry *entry, struct probe_list *list)
{
    int count = put_hook(module, entry, list);

    if (count < 0)
        return count;
    for (size_t index = 0; index < entry->record_count; index++) {
        int state = update_site(module, entry, entry->records[index]);

        if (state < 0)
            return state;
        count += state != SITE_NONE && entry->records[index]->kind != MARKPATCH_SEMAPHORE;
    }
    return count;
}

/* Unhooks a marker, and switches off the sites that nobody else wants. A site that cannot be switched off stays on and
 * calls nothing. hook_data stays for hits under way. */
void markpatch_unhook_entry(const struct module *module, const struct entry *entry)
{
    struct markpatch_marker *marker = entry->marker;
    const struct probe_list *list = __atomic_load_n(&marker->hook_data, __ATOMIC_RELAXED);
    markpatch_hook *hook = markpatch_hit;

    if (!__atomic_load_n(&marker->attached, __ATOMIC_RELAXED) || list->hook != markpatch_hit)
        return;
    __atomic_store_n(&marker->attached, 0, __ATOMIC_SEQ_CST); /* pairs with the tool's stop of the process */
    /* Pairs with the acquire load in __markpatch1_fire, which must still see what record_tools_request stored. */
    __atomic_compare_exchange_n(&marker->hook, &hook, NULL, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    for (size_t index = 0; index < entry->record_count; index++)
        update_site(module, entry, entry->records[index]);
}
