/* Sets up the call of a `--call` patch. markpatch_enter calls these two functions as it does those of dispatcher/hit.c. */
#include "../dispatcher/named_values.h"
#include "../dispatcher/program_state.h"
#include "conversions.h"

/* Returns 1, so that the vector registers are saved and markpatch_next is called. */
int markpatch_begin(const struct site *site, const unsigned char *saved, struct hit *hit)
{
    hit->site = site;
    hit->saved = saved;
    choose_state_saving(hit);
    return 1;
}

static void pass(struct call *call, const struct parameter *parameter, u64 value, struct field_type type)
{
    unsigned char *place = (unsigned char *)call + parameter->place;

    value = converted(value, type, parameter);
    if (parameter->width == sizeof value)
        __builtin_memcpy(place, &value, sizeof value);
    else
        __builtin_memcpy(place, &value, sizeof(uint32_t));
}

/* Passes each argument but errno. Returns false if a pointer on the way to one is null or wild. */
static bool pass_values(const struct hit *hit, const struct call_plan *plan, struct call *call)
{
    struct reading reading;

    start_reading(&reading, hit->site, hit->saved);
    for (unsigned index = 0; index < hit->site->count; index++) {
        const struct operand *operand = &hit->site->operands[index];
        u64 value;

        if (operand->type.kind == TYPE_ERRNO)
            continue;
        if (plan->parameters[index].is_in_file)
            note_readable(&reading, (uintptr_t)operand_sum(&reading, operand));
        if (!read_number(&reading, operand, &value))
            return false;
        pass(call, &plan->parameters[index], value, operand->type);
    }
    return true;
}

/* Sets up the call at first, unless it has to be skipped. After the call it puts errno back, and returns 0. */
int markpatch_next(struct hit *hit, struct call *call, int is_first)
{
    const struct call_plan *plan = MARKPATCH_FOLLOW(const struct call_plan *, hit->site->marker);

    if (!is_first) {
        if (hit->error)
            *hit->error = hit->saved_error;
        return 0;
    }
    if (!pass_values(hit, plan, call)) /* This comes first, as finding errno may change the vector registers. */
        return 0;
    hit->error = errno_address();
    hit->saved_error = hit->error ? *hit->error : 0;
    for (unsigned index = 0; index < hit->site->count; index++)
        if (hit->site->operands[index].type.kind == TYPE_ERRNO)
            pass(call, &plan->parameters[index], (u64)hit->saved_error, (struct field_type){TYPE_SIGNED, sizeof(int)});
    call->probe = MARKPATCH_FOLLOW(uintptr_t, plan->function);
    return 1;
}
