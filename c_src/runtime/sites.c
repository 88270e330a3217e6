/* Reads and writes one site. Only this file knows the kinds of site, and it passes over others. */
#include <elf.h>
#include <errno.h>
#include <string.h>

#include "../shared/machine.h"
#include "registry.h"

/* The part of a site's instruction that switches, and what it holds in each state. */
struct forms {
    uintptr_t address;
    size_t size;
    uint32_t off, on; /* 0 for a branch that cannot reach */
};

/* Returns a record's real kind, which a flag's record keeps among its flags. */
static unsigned kind_of(const struct markpatch_record *record)
{
    bool is_of_flag = record->kind == MARKPATCH_USE && record->flags & MARKPATCH_OF_FLAG;

    return is_of_flag ? MARKPATCH_USE + record->flags / (unsigned)MARKPATCH_KIND_UNIT : record->kind;
}

/* Fills in the forms of a nop or skip site. Returns false if its record makes no sense. */
static bool find_forms(const struct markpatch_record *record, struct forms *forms)
{
    bool skips = kind_of(record) == MARKPATCH_SKIP;
    uintptr_t target =
        skips ? MARKPATCH_FOLLOW(uintptr_t, record->detail) : MARKPATCH_FOLLOW(uintptr_t, record->target);
    struct site_forms site;

    if (!machine_site_forms(MARKPATCH_FOLLOW(uintptr_t, record->code), record->width, target, &site))
        return false;
    *forms = (struct forms){site.address, site.size, skips ? site.branch : site.idle, skips ? site.idle : site.branch};
    return !skips || (site.branch && site.size == record->width);
}

static int read_instruction(const struct markpatch_record *record)
{
    struct forms forms;
    uint32_t now = 0;

    if (!find_forms(record, &forms))
        return -EILSEQ;
    memcpy(&now, (void *)forms.address, forms.size);
    return now == forms.off ? SITE_OFF : now && now == forms.on ? SITE_CALL : -EILSEQ;
}

static int write_instruction(const struct markpatch_loaded *loaded, const struct markpatch_record *record, bool on)
{
    struct forms forms;

    if (!find_forms(record, &forms))
        return -EILSEQ;
    if (!forms.on)
        return -ERANGE;
    return markpatch_write_code(loaded, forms.address, forms.size, on ? forms.off : forms.on,
                                on ? forms.on : forms.off);
}

static void *slot_value(const struct markpatch_slots *slots, enum site_state state)
{
    return state == SITE_OFF ? slots->jump_off : state == SITE_CALL ? slots->jump_call : slots->jump_inline;
}

static int read_slot(const struct markpatch_loaded *loaded, const struct markpatch_record *record)
{
    struct markpatch_slots *slots = MARKPATCH_FOLLOW(struct markpatch_slots *, record->detail);
    void *now;

    if ((uintptr_t)slots % sizeof now || !markpatch_segment_at(loaded, (uintptr_t)slots, sizeof *slots, PF_W))
        return -EILSEQ;
    now = __atomic_load_n(&slots->jump_over, __ATOMIC_RELAXED);
    for (enum site_state state = SITE_OFF; now && state <= SITE_INLINE; state++)
        if (now == slot_value(slots, state))
            return (int)state;
    return -EILSEQ;
}

static int write_slot(const struct markpatch_record *record, enum site_state from, enum site_state to)
{
    struct markpatch_slots *slots = MARKPATCH_FOLLOW(struct markpatch_slots *, record->detail);
    void *old = slot_value(slots, from);

    /* Pairs with MARK__ACQUIRE on the call path. An exchange, so as not to undo the tool's store. */
    __atomic_compare_exchange_n(&slots->jump_over, &old, slot_value(slots, to), false, __ATOMIC_SEQ_CST,
                                __ATOMIC_RELAXED);
    return 0;
}

/* Reads a patched USDT probe's semaphore. It is switched like a site, and counts as on while we have it raised. */
static int read_semaphore(const struct markpatch_loaded *loaded, const struct markpatch_record *record)
{
    unsigned char *raised = MARKPATCH_FOLLOW(unsigned char *, record->target);

    if (!markpatch_segment_at(loaded, MARKPATCH_FOLLOW(uintptr_t, record->code), sizeof(short), PF_W) ||
        !markpatch_segment_at(loaded, (uintptr_t)raised, 1, PF_W))
        return -EILSEQ;
    return __atomic_load_n(raised, __ATOMIC_RELAXED) ? SITE_CALL : SITE_OFF;
}

static int write_semaphore(const struct markpatch_record *record, bool on)
{
    /* Whoever changes the byte changes the count, be it us or the tool. Pairs with the tool's stop of the process. */
    if (__atomic_exchange_n(MARKPATCH_FOLLOW(unsigned char *, record->target), on, __ATOMIC_SEQ_CST) != on)
        __atomic_fetch_add(MARKPATCH_FOLLOW(short *, record->code), on ? 1 : -1, __ATOMIC_SEQ_CST);
    return 0;
}

int markpatch_read_site(const struct markpatch_loaded *loaded, const struct markpatch_record *record)
{
    if (record->kind == MARKPATCH_SEMAPHORE)
        return read_semaphore(loaded, record);
    if (!markpatch_segment_at(loaded, MARKPATCH_FOLLOW(uintptr_t, record->code), record->width, PF_X))
        return SITE_NONE; /* the linker discarded its function */
    switch (kind_of(record)) {
    case MARKPATCH_NOP:
    case MARKPATCH_SKIP:
        return read_instruction(record);
    case MARKPATCH_SLOT:
        return read_slot(loaded, record);
    default:
        return SITE_NONE;
    }
}

/* Switches a site. `from` is what markpatch_read_site returned. If that is out of date, nothing is written. */
int markpatch_write_site(const struct markpatch_loaded *loaded, const struct markpatch_record *record,
                         enum site_state from, enum site_state to)
{
    switch (kind_of(record)) {
    case MARKPATCH_NOP:
    case MARKPATCH_SKIP:
        return write_instruction(loaded, record, to != SITE_OFF);
    case MARKPATCH_SLOT:
        return write_slot(record, from, to);
    case MARKPATCH_SEMAPHORE:
        return write_semaphore(record, to != SITE_OFF);
    default:
        return -EILSEQ;
    }
}
