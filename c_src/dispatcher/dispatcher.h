/* The probe dispatcher: the code that the stub of a patched probe calls. The tool copies it into the program, so it
 * has no relocations and no writable data, and uses no library.
 *
 * It is compiled for general registers only. So the built-in probe changes no vector state and no errno, and those are
 * saved only around a user's probe function. A hit that only prints may take 1.5 KiB of the program's stack,
 * and no more.
 *
 * markpatch/patching/probes writes these structures, always together with the copy of this code that reads them. In a
 * process the tracing agent reads sites too, so a change to them takes a new version of the scratch regions.
 */
#ifndef MARKPATCH_DISPATCHER_H
#define MARKPATCH_DISPATCHER_H

#include "../shared/machine.h"

#define MOST_OPERANDS 12
#define MOST_VALUES 32 /* the operands of a site that only the tracing agent reads, such as a function's */
#define DISPATCHER_STATE_SIZE 16 /* the writable bytes at a struct file's `state_cache` */

/* Where the assembly finds the fields of struct call. */
#define CALL_INTEGERS 112
#define CALL_FLOATS 176
#define CALL_PROBE 240
#define CALL_SIZE 288

/* The values of `access`, besides 0. A site is plain if each operand is an integer, and only a displacement from a
 * general register or from none. In a process's scratch region, a plain site with no recording stub is quick: its
 * marker's hook_data is null, or an agent_shortcut. A quick site may also have strings without a limit, whose addresses
 * are like those integers. */
#define SITE_PLAIN 1
#define SITE_QUICK 2

/* Where the assembly finds the fields of struct hit. */
#define HIT_STATE_SIZE 0
#define HIT_STATE_WAY 4
#define HIT_SIZE 160

#ifndef __ASSEMBLER__

#include <markpatch/duties.h>

#include "../shared/probe.h"
#include "../shared/system.h"

#pragma GCC visibility push(hidden) /* so that nothing is reached through a GOT */

typedef uint64_t u64;

/* An operand names a register by one of these, by an offset into the saved registers, or by FIRST_VECTOR plus an offset
 * into what markpatch_save_vectors stores. */
enum { NO_REGISTER = -0x8000, STACK_POINTER = -0x7fff, FIRST_VECTOR = 0x4000 };
enum { NO_LIMIT = 0xffff };
enum {
    OPERAND_MEMORY = 1,
    OPERAND_SIGNED = 2,
    OPERAND_RELATIVE = 4,     /* the displacement counts from this structure */
    OPERAND_INDEX_SIGNED = 8, /* the index is 32 bits */
    OPERAND_INDEX_UNSIGNED = 16,
    OPERAND_THREAD = 32, /* the address counts from the thread pointer */
    OPERAND_WHOLE = 64,  /* it is just the eight bytes of a general register */
    OPERAND_PAIR = 128,  /* `base` has its low 32 bits, and `index` its high ones */
};

/* The location and the type of one field. base + index * scale + displacement is the value, or with OPERAND_MEMORY
 * its address. `size` bytes of it are read, and widened to the type. */
struct operand {
    _Alignas(8) int64_t displacement;
    short base, index;
    unsigned char scale, size;
    unsigned short flags;
    /* Of a string, no more bytes are read than the largest of `limit` and the values of the operands that have a bit
     * in `limiters`. */
    unsigned short limit, limiters;
    struct field_type type;
    unsigned short path_at; /* how far after this structure its struct value_path is, or 0 if it has none */
};

/* The rest of the way to a value of the program's own, such as req->peer->port. Only the tracing agent reads it.
 *
 * For each offset, the operand's sum is replaced by the pointer at that address, plus the offset. OPERAND_MEMORY
 * applies after that. */
struct value_path {
    unsigned char offset_count;
    unsigned char bit_offset, bit_size; /* if the size is not 0, the value is just these bits of what is read */
    bool is_named;                      /* a string that cannot be read is unknown, and not a text that says so */
    unsigned char number;               /* by which --where knows the value, or 0 */
    _Alignas(8) int64_t offsets[];
};

/* Describes one point of a patched probe. Its stub passes this to markpatch_enter. */
struct site {
    markpatch_offset marker; /* the probe's name and its listeners */
    markpatch_offset format; /* displays the fields */
    unsigned char count, access;
    unsigned short stack_pointer; /* how far above the saved registers the site's stack pointer was */
    markpatch_offset point;       /* the instruction before which the probe fires */
    markpatch_offset field_names; /* a text that names the fields for the tool; see buffers.h */
    unsigned char kind;           /* a probe_kind */
    bool is_followed_jump;        /* the point is a tail jump whose target is patched too */
    unsigned short part_count;    /* if this is not 0, a struct jump_check follows the operands */
    markpatch_offset stub_state;  /* its struct stub_state if it has a recording stub, or else 0 */
    struct operand operands[];
};

/* A range of a function's code. */
struct code_part {
    markpatch_offset start;
    uint32_t size;
};

/* Tells whether an indirect jump is a computed goto, which leads into one of the parts, or a tail call. */
struct jump_check {
    struct operand target; /* a pointer, in general registers or in memory that those point to */
    struct code_part parts[];
};

/* What the dispatcher knows of the file that it is in. An offset of 0 means that the file has no such thing. */
struct file {
    markpatch_offset phase;       /* an int that says if the constructor has run; a copy added to a process has none */
    markpatch_offset state_cache; /* the dispatcher's state: how to save vector registers, and which file stderr is */
    /* errno is found through errno_function, through errno_slot and got, through errno_offset or errno_pointer. */
    markpatch_offset errno_function;       /* the file's own __errno_location */
    markpatch_offset errno_slot;           /* a GOT word for __errno_location */
    markpatch_offset got;                  /* the start of the GOT that holds errno_slot */
    int errno_offset;                      /* errno's distance from the thread pointer */
    markpatch_offset iterate_slot;         /* a GOT word for dl_iterate_phdr */
    markpatch_offset next_init, next_fini; /* the file's own DT_INIT and DT_FINI functions */
    _Alignas(8) u64 errno_pointer;         /* in a process, the address of the C library's __errno_location */
};

/* The state of one hit. It lies on the program's stack. */
struct hit {
    unsigned state_size, state_way; /* the bytes that the vector registers take, and a STATE_ constant to save them */
    _Alignas(8) u64 values[MOST_OPERANDS]; /* widened as for printf; a float is the bits of a double */
    const struct site *site;
    const unsigned char *saved; /* the registers */
    uintptr_t call;          /* the probe function that is still to be called, as a distance from the marker, or 0 */
    markpatch_hook *hook;    /* the marker's hook, if that is still to be called */
    int *error, saved_error; /* errno's address and value, which is restored after the probe function */
    unsigned short unreadable; /* a bit for each operand that cannot be read; a hook then gets a null format */
    unsigned short cut_texts;  /* a bit for each bad string whose precision would cut the text that stands for it */
};

/* The hook of a marker in a process's scratch region. It is a function of the tracing agent, which leaves the vector
 * registers alone as the dispatcher does. It gets a hit that has only `site` and `saved`. */
typedef void agent_hook(struct markpatch_marker *, struct hit *);
/* The tracing agent's fast path. It does all that a hit needs and returns true, or does nothing and returns false. */
typedef bool agent_shortcut(const struct site *, const unsigned char *saved, struct markpatch_marker *);

/* A call of a user's probe function or of a marker's hook, which the assembly is to make. */
struct call {
    uintptr_t stack[8 * (MOST_OPERANDS + 2) / sizeof(uintptr_t)]; /* its arguments, where the ABI puts them */
    u64 integers[8], floats[8];
    u64 probe;
    u64 list[4]; /* a va_list of the values */
};

extern const struct file markpatch_file;
extern const char markpatch_null_text[], markpatch_bad_text[]; /* what stands for a string that cannot be read */

/* Calls the function in a GOT word as a PLT entry would, so that lazy binding works. */
void *markpatch_call_slot(const void *slot, const void *got);
/* Stores the low 64 bits of the vector registers, at least as far as the byte at the offset `wanted`. */
void markpatch_save_vectors(u64 low_halves[32], unsigned wanted);
void markpatch_read_operands(struct hit *hit); /* fills in `values`, `unreadable` and `cut_texts` */
void markpatch_print(const char *name, const char *format, const u64 *values, unsigned unreadable);
void markpatch_guard_print(struct hit *hit); /* see print.c */

/* Returns where an argument of a hooked function is, to be read or changed. */
static inline uintptr_t *argument(const struct hit *hit, unsigned index)
{
    const struct operand *operand = &hit->site->operands[index];
    uintptr_t offset = operand->base == STACK_POINTER ? hit->site->stack_pointer : (uintptr_t)operand->base;

    return (uintptr_t *)((uintptr_t)hit->saved + offset + (uintptr_t)operand->displacement);
}

static inline const struct value_path *path_of(const struct operand *operand)
{
    return operand->path_at ? (const void *)((uintptr_t)operand + operand->path_at) : NULL;
}

/* Returns the value of an operand of a site that is plain. */
static inline u64 plain_value(const struct site *site, const struct operand *operand, const unsigned char *saved)
{
    u64 value;

    if (__builtin_expect(operand->flags & OPERAND_WHOLE, 1)) {
        __builtin_memcpy(&value, saved + operand->base, sizeof value);
        return value;
    }
    if (operand->base >= 0)
        __builtin_memcpy(&value, saved + operand->base, sizeof value);
    else
        value = operand->base == STACK_POINTER ? (uintptr_t)saved + site->stack_pointer : 0;
    value += (u64)operand->displacement;
    return operand->size == sizeof value ? value : narrowed(value, operand->size, operand->flags & OPERAND_SIGNED);
}

/* Reads the operands of a site that has only plain integers. Returns false for any other site. */
static inline bool read_plain_operands(const struct site *site, const unsigned char *saved, u64 *values)
{
    if (!site->access)
        return false;
    for (unsigned index = 0, count = site->count; index < count; index++) {
        if (site->operands[index].type.kind == TYPE_STRING)
            return false;
        values[index] = plain_value(site, &site->operands[index], saved);
    }
    return true;
}

/* A double's magnitude in decimal: 0.DIGITS times ten to the point. The digits are made as they are asked for. */
struct decimal {
    u64 bits;
    int point;
    int count;      /* of digits, once rounded, without trailing zeros */
    int rounded_up; /* the last of them is one more than the exact one */
    int taken;
    int whole_digits, fraction_start; /* see decimal.c */
    unsigned limbs[37];
};
/* Rounds the double with these bits to `digits` digits after the point, or with `significant` to so many in all. */
void markpatch_decimal(struct decimal *decimal, u64 bits, long digits, int significant);
/* Returns the next digit of the rounded number, from its first significant one on, and then '0' for ever. */
char markpatch_next_digit(struct decimal *decimal);

#pragma GCC visibility pop

#endif
#endif
