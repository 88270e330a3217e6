/* Reads the fields of a function's probes: its arguments, its result, and the values that the user has named.
 *
 * A value that cannot be read is unknown, and the others are recorded all the same.
 */
#include "../dispatcher/named_values.h"
#include "tracing_agent.h"

/* Checks a string. One that a format asks for is replaced as printf would, unless that text would be cut short. */
static bool check_string(struct reading *reading, const struct operand *operand, const u64 *values, u64 *value)
{
    const struct value_path *path = path_of(operand);
    size_t limit = string_limit(operand, values);

    if (is_string(reading, (uintptr_t)*value, limit))
        return true;
    if (path && path->is_named)
        return false;
    if (limit < (*value ? sizeof "(bad pointer)" : sizeof "(null)") - 1)
        *value = 0;
    else
        *value = (uintptr_t)(*value ? markpatch_bad_text : markpatch_null_text);
    return true;
}

uint32_t markpatch_read_values(const struct trace_session *session, const struct hit *hit, uint64_t *values)
{
    const struct site *site = hit->site;
    struct reading reading;
    uint32_t unknown = 0;

    start_reading(&reading, site, hit->saved);
    for (unsigned index = 0; index < site->count; index++) {
        const struct operand *operand = &site->operands[index];

        if (operand->type.kind == TYPE_ERRNO) {
            values[index] = trace_errno(session);
            unknown |= (uint32_t)!*session->errno_function << index;
        } else if (!read_number(&reading, operand, &values[index])) {
            values[index] = 0;
            unknown |= 1u << index;
        }
    }
    for (unsigned index = 0; index < site->count; index++) {
        const struct operand *operand = &site->operands[index];

        if (operand->type.kind == TYPE_STRING && !(unknown >> index & 1))
            unknown |= (uint32_t)!check_string(&reading, operand, values, &values[index]) << index;
    }
    return unknown;
}
