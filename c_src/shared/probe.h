/* The kinds of probe and the types of their fields. The dispatcher reads them in a site, the recorder publishes them in
 * its catalog, and markpatch/probes has the same records in Python. */
#ifndef MARKPATCH_PROBE_H
#define MARKPATCH_PROBE_H

#include <stdbool.h>
#include <stdint.h>

enum probe_kind {
    PROBE_MARKER, /* a MARK that was compiled into the program */
    PROBE_USDT,
    PROBE_HOOK, /* markpatch's own, in a function such as execve; it gives no events */
    /* The last field of each of these four is the frame: the stack pointer that the call began with. */
    PROBE_FUNCTION_ENTRY,
    PROBE_FUNCTION_RETURN,
    /* These two are in a function that a traced one jumps to. They give no events of their own. */
    PROBE_TAIL_TARGET_ENTRY,
    PROBE_TAIL_TARGET_RETURN,
    PROBE_SOURCE_LINE, /* its fields are read as a function's are, and it has no frame */
};

enum type_kind {
    TYPE_UNKNOWN, /* the value cannot be known, and is recorded as a null string */
    TYPE_SIGNED,
    TYPE_UNSIGNED,
    TYPE_POINTER,
    TYPE_ERRNO, /* the thread's errno at the hit, which a marker does not pass */
    TYPE_DOUBLE,
    TYPE_LONG_DOUBLE, /* it is recorded as a double */
    TYPE_STRING,
    TYPE_WIDE_STRING, /* it is recorded as UTF-8 */
    TYPE_UNTYPED,     /* a whole register, which is taken to be signed, and may hold a narrower integer */
};

/* The type of a field. A number is passed and recorded in 64 bits, of which the low `size` bytes count. */
struct field_type {
    unsigned char kind, size;
};

static inline bool probe_is_tail_target(unsigned kind)
{
    return kind == PROBE_TAIL_TARGET_ENTRY || kind == PROBE_TAIL_TARGET_RETURN;
}

static inline bool type_is_integer(struct field_type type)
{
    return type.kind == TYPE_SIGNED || type.kind == TYPE_UNSIGNED || type.kind == TYPE_POINTER ||
           type.kind == TYPE_UNTYPED;
}

static inline bool type_is_string(struct field_type type)
{
    return type.kind == TYPE_STRING || type.kind == TYPE_WIDE_STRING;
}

/* Returns the low `size` bytes of a value, widened again. */
static inline uint64_t narrowed(uint64_t value, unsigned size, bool is_signed)
{
    unsigned spare = 64 - 8 * size;

    return is_signed ? (uint64_t)((int64_t)(value << spare) >> spare) : value << spare >> spare;
}

/* The text by which the tool knows that a file was linked with the print guard, even if the file is stripped. */
#define GUARD_SIGNATURE "markpatch linked print guard 1"

#endif
