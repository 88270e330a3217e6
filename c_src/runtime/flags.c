/* Switches the flags of a module that has just been loaded, before any of its code runs.
 *
 * That is the only moment at which the runtime may: later, a thread could pass one site that is switched and then one
 * that is not. A flag follows its namesake in an earlier module, if that has been switched in this process. Otherwise it
 * is switched on if `markpatch run` has given its exact name.
 */
#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "grace.h"
#include "registry.h"

#define EACH_RECORD(loaded, record)                                       \
    for (struct table table = {0}; markpatch_next_table(loaded, &table);) \
        for (const struct markpatch_record *record = table.records; record < table.records + table.length; record++)

static flag_reporter *report;

/* Returns the flag that a record belongs to, or null if it has none that this runtime can read. */
static struct markpatch_flag *flag_of(const struct markpatch_loaded *loaded, const struct markpatch_record *record)
{
    struct markpatch_flag *flag = MARKPATCH_FOLLOW(struct markpatch_flag *, record->marker);

    if (!(record->flags & MARKPATCH_OF_FLAG) || !markpatch_is_record(loaded, record) ||
        !markpatch_segment_at(loaded, (uintptr_t)flag, sizeof *flag, PF_W))
        return NULL;
    return flag->format == MARKPATCH_FLAG_FORMAT ? flag : NULL;
}

static const char *name_of(const struct markpatch_flag *flag)
{
    return MARKPATCH_FOLLOW(const char *, flag->marker.name);
}

/* Returns the names that `markpatch run` has given, one on each line, or null. A program may change its environment, so
 * the first call makes a copy. */
static const char *requested_names(void)
{
    static bool is_read;
    static const char *names;

    if (!is_read && !getauxval(AT_SECURE)) {
        const char *setting = getenv("MARKPATCH_CONTROL"), *lines = getenv("MARKPATCH_ENABLE");

        if (lines && setting && (!strcmp(setting, "1") || !strcmp(setting, "on-demand") || !strcmp(setting, "startup")))
            names = markpatch_copy_text(lines);
    }
    is_read = true;
    return names;
}

static bool has_line(const char *lines, const char *name)
{
    size_t length = strlen(name);

    for (const char *at = lines; length && (at = strstr(at, name)); at++)
        if ((at == lines || at[-1] == '\n') && (!at[length] || at[length] == '\n'))
            return true;
    return false;
}

/* Brings a site to the state that its flag's wish gives, and returns 0 or -errno. It looks again after every write,
 * since the tool may have switched the flag just before. */
static int update_site(const struct markpatch_loaded *loaded, const struct markpatch_flag *flag,
                       const struct markpatch_record *record)
{
    for (;;) {
        int now = markpatch_read_site(loaded, record), error;
        /* Pairs with the tool's stop of the process. */
        unsigned wish = __atomic_load_n(&flag->wish, __ATOMIC_SEQ_CST);
        enum site_state wanted = wish == MARKPATCH_WISH_ON ? SITE_CALL : SITE_OFF;

        if (now <= SITE_NONE || now == (int)wanted)
            return now < 0 ? now : 0;
        if ((error = markpatch_write_site(loaded, record, (enum site_state)now, wanted)))
            return error;
    }
}

/* Updates every site of a flag that can be. Returns 0, or -errno for the first that cannot. */
static int update_sites(const struct markpatch_loaded *loaded, const struct markpatch_flag *flag)
{
    int first_error = 0;

    EACH_RECORD(loaded, record)
        if (flag_of(loaded, record) == flag) {
            int error = update_site(loaded, flag, record);

            first_error = first_error ? first_error : error;
        }
    return first_error;
}

/* Switches a flag, unless the tool or a runtime has done so already. If some site fails, all are left off. */
static void switch_flag(const struct markpatch_loaded *loaded, struct markpatch_flag *flag, unsigned wish)
{
    unsigned unset = MARKPATCH_WISH_AS_SITES;
    int error;

    /* Pairs with the tool's stop of the process. */
    if (!__atomic_compare_exchange_n(&flag->wish, &unset, wish, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST) ||
        !(error = update_sites(loaded, flag)))
        return;
    __atomic_store_n(&flag->wish, MARKPATCH_WISH_OFF, __ATOMIC_SEQ_CST); /* pairs with the load in update_site */
    update_sites(loaded, flag);
    if (report)
        report(name_of(flag), -error);
    else /* so that it is tried again once the failure can be reported; pairs with the exchange above */
        __atomic_store_n(&flag->wish, MARKPATCH_WISH_AS_SITES, __ATOMIC_SEQ_CST);
}

static void switch_requested(const struct markpatch_loaded *loaded)
{
    const char *names = requested_names();
    struct markpatch_flag *flag;

    if (!names)
        return;
    EACH_RECORD(loaded, record)
        if ((flag = flag_of(loaded, record)) && has_line(names, name_of(flag)))
            switch_flag(loaded, flag, MARKPATCH_WISH_ON);
}

/* Gives a module's flag the state of a flag in another module, if they have the same name and that has been switched. */
static void follow_flag(const struct markpatch_loaded *loaded, const struct markpatch_flag *leader)
{
    unsigned wish = __atomic_load_n(&leader->wish, __ATOMIC_SEQ_CST); /* pairs with the tool's stop of the process */
    struct markpatch_flag *flag;

    if (wish == MARKPATCH_WISH_AS_SITES)
        return;
    EACH_RECORD(loaded, record)
        if ((flag = flag_of(loaded, record)) && strcmp(name_of(flag), name_of(leader)) == 0) {
            switch_flag(loaded, flag, wish);
            return;
        }
}

void markpatch_switch_new_flags(const struct module *added)
{
    const struct markpatch_flag *leader;

    if (!added->has_flags)
        return;
    for (const struct module *module = markpatch_modules; module; module = module->next) {
        if (module == added || !module->has_flags)
            continue;
        EACH_RECORD(&module->loaded, record)
            if ((leader = flag_of(&module->loaded, record)))
                follow_flag(&added->loaded, leader);
    }
    switch_requested(&added->loaded);
    markpatch_sync_threads();
}

static int visit_module(struct markpatch_loaded *loaded, size_t size, void *context)
{
    (void)size;
    (void)context;
    markpatch_lock();
    switch_requested(loaded);
    markpatch_unlock();
    return 0;
}

void markpatch_switch_requested_flags(flag_reporter *reporter)
{
    bool has_names;

    markpatch_lock();
    report = reporter ? reporter : report;
    has_names = requested_names() != NULL;
    markpatch_unlock();
    if (has_names)
        markpatch_each_loaded(visit_module, NULL);
}
