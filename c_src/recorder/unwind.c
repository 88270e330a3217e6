/* Walks a hit's stack by the modules' unwind tables. */
#include "event.h"

/* Returns the module that has an address, or null. The latest one that was listed wins. */
static const struct trace_module *module_at(const struct trace_modules *modules, uintptr_t pc)
{
    /* Pairs with the tool's write of the count, which follows that of the module. */
    for (uint32_t index = __atomic_load_n((const uint32_t *)&modules->count, __ATOMIC_ACQUIRE); index--;)
        if (pc >= modules->each[index].start && pc < modules->each[index].end)
            return &modules->each[index];
    return NULL;
}

/* Returns how to unwind from an instruction, or null if the tables do not say. */
static const struct unwind_row *row_at(struct trace_scratch *scratch, const struct trace_module *module, uintptr_t pc)
{
    struct known_row *known = &scratch->rows[trace_bucket(pc) % KNOWN_ROWS];
    uint64_t address = pc - (uintptr_t)module->bias;

    if (known->at.module != module->number || known->at.address != address) {
        known->at.module = 0; /* a signal handler may jump out of this hit */
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with the load above, in a later hit */
        if (!markpatch_trace_find_row(module, pc, &known->row))
            known->row.frame.base = PLACE_LOST;
        known->at.address = address;
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* pairs with that load too */
        known->at.module = module->number;
    }
    return known->row.frame.base == PLACE_LOST ? NULL : &known->row;
}

static uintptr_t address_of(struct place place, const struct trace_origin *at, uintptr_t frame)
{
    return (place.base == PLACE_BY_SP ? at->sp : place.base == PLACE_BY_FP ? at->fp : frame) + (uintptr_t)place.offset;
}

/* Changes `at` to the caller's registers. Returns false where the stack ends. */
static bool step_out(struct careful *stack, const struct unwind_row *row, struct trace_origin *at)
{
    uintptr_t frame = address_of(row->frame, at, 0), values[FOLLOWED] = {0, at->fp, at->link, 0};

    if (row->is_indirect)
        frame = (uintptr_t)markpatch_trace_peek(stack, frame, sizeof frame);
    values[AT_SP] = frame;
    for (unsigned index = 0; index < FOLLOWED; index++) {
        struct place place = row->saved[index];

        if (place.base == PLACE_LOST)
            values[index] = 0;
        else if (place.base == PLACE_IS_SP)
            values[index] = at->sp + (uintptr_t)place.offset;
        else if (place.base == PLACE_IS_PC || place.base == PLACE_IS_ROW)
            values[index] = at->pc - (place.base == PLACE_IS_ROW && at->is_caller) + (uintptr_t)place.offset;
        else if (place.base != PLACE_SAME)
            values[index] = (uintptr_t)markpatch_trace_peek(stack, address_of(place, at, frame), sizeof frame);
    }
    values[AT_RETURN] = values[row->returns_by_link ? AT_LINK : AT_RETURN] & MACHINE_CODE_BITS;
    if (stack->has_failed || !values[AT_RETURN] || (values[AT_SP] == at->sp && values[AT_RETURN] == at->pc))
        return false;
    *at = (struct trace_origin){values[AT_RETURN], values[AT_SP], values[AT_FP], values[AT_LINK], !row->is_signal};
    return true;
}

unsigned markpatch_trace_unwind(const struct trace_modules *modules, struct trace_scratch *scratch,
                                struct trace_origin from)
{
    struct careful stack = {{0, 0}, false};
    uintptr_t own_page = (uintptr_t)&stack / SYSTEM_SMALLEST_PAGE;
    unsigned count = 0;

    stack.good_pages[own_page % 2] = own_page;
    for (bool is_shown = !from.is_caller; count < TRACE_MAX_FRAMES; is_shown = true) {
        uintptr_t pc = from.pc - from.is_caller; /* inside the call, which may be its function's last instruction */
        const struct trace_module *module = module_at(modules, pc);
        const struct unwind_row *row = module ? row_at(scratch, module, pc) : NULL;

        /* No call comes before the code that a signal handler returns to, and not all kernels' tables pretend so. */
        if (!row && module && (row = row_at(scratch, module, from.pc)) && !row->is_signal)
            row = NULL;
        if (is_shown)
            scratch->frames[count++] = module ? (struct trace_frame){module->number, pc - (uintptr_t)module->bias}
                                              : (struct trace_frame){0, pc};
        if (!row || !step_out(&stack, row, &from))
            break;
    }
    return count;
}
