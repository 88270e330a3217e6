/* The code that a patched USDT site calls. The tool compiles it for the target and copies it into
 * the file, so it has no relocations and no writable data, and uses no library.
 *
 * It is compiled for general registers only. So the built-in probe changes no vector state and no
 * errno, and those are saved only around somebody else's probe. markpatch/usdt/support.py writes
 * these structures; none outlives the patched file's own copy of this code.
 */
#ifndef MARKPATCH_USDT_SUPPORT_H
#define MARKPATCH_USDT_SUPPORT_H

#define MOST_OPERANDS 12

/* Where the assembly finds the fields of struct hit. */
#define HIT_INTEGERS 96
#define HIT_FLOATS 160
#define HIT_PROBE 224
#define HIT_STATE_SIZE 232
#define HIT_STATE_WAY 240
#define HIT_SIZE 448

#define STATE_FXSAVE 1
#define STATE_XSAVE 2
#define STATE_XSAVEC 3
#define STATE_IN_USE 4 /* xsavec too, and xgetbv tells which parts are in use */
#define STATE_MASK 0xe7 /* x87, SSE, AVX and AVX-512: what a C function may change */

#ifndef __ASSEMBLER__

#include <markpatch/abi.h>

#pragma GCC visibility push(hidden) /* so that nothing is reached through a GOT */

typedef unsigned long u64;

enum { NO_REGISTER = -0x8000, STACK_POINTER = -0x7fff }; /* else an offset into the saved registers */
enum {
    OPERAND_MEMORY = 1,
    OPERAND_SIGNED = 2,
    OPERAND_FLOAT = 4,
    OPERAND_RELATIVE = 8, /* the displacement counts from this structure */
    OPERAND_STRING = 16,
    OPERAND_INDEX_SIGNED = 32, /* the index is 32 bits */
    OPERAND_INDEX_UNSIGNED = 64,
};

/* base + index * scale + displacement is the value, or with OPERAND_MEMORY its address. */
struct operand {
    long displacement;
    short base, index;
    unsigned char scale, size, flags, reserved;
};

struct site {
    markpatch_offset marker, format;
    unsigned count;
    unsigned stack_pointer; /* how far above the saved registers the site's stack pointer was */
    struct operand operands[];
};

/* Offsets of 0 mean that the file has no such thing. */
struct file {
    markpatch_offset phase;
    markpatch_offset state_cache;           /* a writable u64 */
    markpatch_offset errno_function;        /* __errno_location, or */
    markpatch_offset errno_slot;            /* a GOT word for it, or */
    int errno_offset;                       /* errno's place from the thread pointer */
    markpatch_offset iterate_slot;          /* a GOT word for dl_iterate_phdr */
    markpatch_offset next_init, next_fini;
};

struct hit {
    u64 stack[MOST_OPERANDS], integers[8], floats[8]; /* the probe's arguments, where the ABI puts them */
    u64 probe;
    u64 state_size, state_way;
    u64 values[MOST_OPERANDS]; /* widened as for printf; a float is the bits of a double */
    u64 list[4];               /* a va_list of the values */
    const struct site *site;
    u64 call;
    markpatch_hook *hook;
    int *error, saved_error;
};

extern const struct file markpatch_file;

long markpatch_system_call(long number, long a, long b, long c, long d);
void *markpatch_call_slot(const u64 *slot); /* as a PLT entry would, so that lazy binding works */
void markpatch_print(const char *name, const char *format, const u64 *values, unsigned unreadable);

/* The exact decimal digits of a double's magnitude: 0.text times ten to the point. */
struct decimal {
    int count, point;
    char text[792];
};
void markpatch_decimal(struct decimal *decimal, u64 bits);
void markpatch_round(struct decimal *decimal, long count);

#pragma GCC visibility pop

#endif
#endif
