/* The call dispatcher: the code that makes the call of a `--call` patch.
 *
 * It is built with the probe dispatcher's assembly, which saves and restores every register, and it reads the same
 * struct site, whose operands are the arguments. That site's `marker` leads to a struct call_plan.
 * markpatch/patching/calls writes both, always together with the copy of this code that reads them.
 */
#ifndef MARKPATCH_CALL_PLAN_H
#define MARKPATCH_CALL_PLAN_H

#include <markpatch/abi.h>
#include <stdbool.h>

enum { MOST_STACK_BYTES = 96 }; /* of arguments; every machine's markpatch_enter passes at least so many */

enum parameter_kind { PARAMETER_SIGNED, PARAMETER_UNSIGNED, PARAMETER_BOOL, PARAMETER_FLOAT };

/* What one operand is converted to, and where it goes. */
struct parameter {
    unsigned char kind, size; /* a parameter_kind, and the bytes of the type */
    unsigned char width;      /* the bytes that are stored, which for an integer are at least a word's */
    bool is_in_file;          /* the operand's first load is from one of the file's variables, and needs no check */
    unsigned short place;     /* its offset in struct call */
};

struct call_plan {
    markpatch_offset function; /* with its mode bit */
    struct parameter parameters[];
};

#endif
