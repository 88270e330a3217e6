/* Expands MARK_IF into a site and its table records, in the nop or the slot layout. Internal.
 *
 * The site is a marker's, without the symbols of the 2006 convention, by which a loader or an earlier release would
 * switch it. Its target is the program's own code for a flag that is on.
 */
#ifndef MARKPATCH_FLAGS_H
#define MARKPATCH_FLAGS_H

#define MARK__FLAG(name) "__markpatch1_flag." name

/* Emits a struct markpatch_record for a flag. `percent` is as for MARK__RECORD. */
#define MARK__FLAG_RECORD(percent, kind, width, name, code, target, detail)           \
    ".pushsection markpatch1,\"aR?\"," percent "progbits\n.balign 4\n"                \
    ".byte " MARK__TEXT(MARKPATCH_USE) ", "                                           \
    MARK__TEXT(MARK__BUILD_FLAGS + MARKPATCH_OF_FLAG + (kind - MARKPATCH_USE) * MARKPATCH_KIND_UNIT) ", " width ", 0\n" \
    ".long " MARK__TEXT(__LINE__) "\n.long " MARK__FLAG(name) " - .\n"                \
    ".long " code " - .\n.long " target " - .\n.long " detail "\n.popsection\n"

#ifdef MARK_SLOTS
#define MARK__FLAG_SITE(name)                                                         \
    __asm__ __inline goto(                                                            \
        "21:\n" MARK__SLOT_JUMP "3:\n" MARK__PAD MARK__JUMP " %l[mark__on]\n5:\n" MARK__PAD \
        ".pushsection .data.markpatch_slots,\"aw?\",%%progbits\n.balign " MARK__POINTER_SIZE "\n" \
        "7: " MARK__POINTER "5b, 3b, 0, 5b\n.popsection\n"                            \
        MARK__FLAG_RECORD("%%", MARKPATCH_SLOT, "9b - 8b", name, "21b", "%l[mark__on]", "7b - .") \
        : : : MARK__SLOT_SCRATCH : mark__on)
#else

/* Nothing in the code of a nop site says whose it is, so a linker with --icf would fold two functions that differ only
 * in their flags. A relocation that changes no byte keeps them apart. The kernel folds nothing, and its loader for
 * some machines rejects such a relocation. */
#ifdef __KERNEL__
#define MARK__KEEP_APART(name) ""
#else
#define MARK__KEEP_APART(name) ".reloc ., BFD_RELOC_NONE, " MARK__FLAG(name) "\n"
#endif

#define MARK__FLAG_SITE(name)                                                         \
    __asm__ __inline goto(                                                            \
        MARK__KEEP_APART(name) MARK__NOP_SITE                                         \
        MARK__FLAG_RECORD("%%", MARK__NOP_KIND, "2b - 21b", name, "21b", "%l[mark__on]", MARK__NOP_DETAIL) \
        : : : : mark__on)
#endif

/* The assembly of the use record and, once for each name, of the struct markpatch_flag. It adds no instruction. */
#define MARK__FLAG_DESCRIPTION(percent, name)                                         \
    "21:\n.pushsection .rodata.markpatch,\"a?\"," percent "progbits\n"                \
    "2: .byte 0\n3: .asciz " MARK__TEXT(MARK__TEXT(__FILE__)) "\n.popsection\n"       \
    MARK__FLAG_RECORD(percent, MARKPATCH_USE, "0", name, "21b", "2b", "3b - .")       \
    ".ifndef " MARK__FLAG(name) "\n"                                                  \
    ".pushsection .data.markpatch,\"awG\"," percent "progbits," MARK__FLAG(name) ",comdat\n" \
    ".weak " MARK__FLAG(name) "\n.hidden " MARK__FLAG(name) "\n.balign " MARK__POINTER_SIZE "\n" \
    MARK__FLAG(name) ": " MARK__POINTER "0, 0, 0, 0\n"                                \
    ".long 16, 0, " MARK__TEXT(MARKPATCH_FLAG_FORMAT) ", " MARK__TEXT(MARKPATCH_WISH_AS_SITES) "\n" \
    ".asciz \"" name "\"\n.popsection\n.endif\n"

#ifdef __clang__
#define MARK__DESCRIBE_FLAG(name) __asm__ __inline(MARK__FLAG_DESCRIPTION("%", name));
#else
/* gcc assumes that a basic asm statement clobbers memory, which would keep a loop's variables out of registers even
 * while the flag is off. So one is used only if the file's name has a character that is special in an extended one. */
#define MARK__DESCRIBE_FLAG(name)                                                     \
    if (__builtin_strcspn(__FILE__, "%{|}") + 1 == sizeof __FILE__)                   \
        __asm__ __volatile__ __inline(MARK__FLAG_DESCRIPTION("%%", name) : :);        \
    else                                                                              \
        __asm__ __inline(MARK__FLAG_DESCRIPTION("%", name));
#endif

#ifdef __cplusplus

/* A lambda can stand where a statement expression cannot, as in an initialiser outside any function. It also keeps
 * the asm goto out of coroutines, and away from the destructors of its function. */
#define MARK__FLAG_VALUE(name)                                                        \
    []() __attribute__((__always_inline__, __no_instrument_function__)) -> bool {     \
        MARK__FLAG_SITE(name);                                                        \
        return false;                                                                 \
    mark__on: MARK__COLD;                                                             \
        MARK__DESCRIBE_FLAG(name)                                                     \
        return true;                                                                  \
    }()

#else

#define MARK__FLAG_VALUE(name)                                                        \
    __extension__({                                                                   \
        __label__ mark__on, mark__done;                                               \
        int mark__is_on = 0;                                                          \
        MARK__FLAG_SITE(name);                                                        \
        goto mark__done;                                                              \
    mark__on: MARK__COLD;                                                             \
        MARK__DESCRIBE_FLAG(name)                                                     \
        mark__is_on = 1;                                                              \
    mark__done:                                                                       \
        mark__is_on;                                                                  \
    })

#endif

/* This is never a constant expression. If it were false while the compiler evaluates one, as a marker is off then,
 * `const bool is_on = MARK_IF(name)` would be false for good. */
#ifdef __clang__
/* clang takes the label of an asm goto to be unlikely. It would move a hint onto an earlier branch, such as a loop's. */
#define MARK__IS_ON(name) (MARK__FLAG_VALUE(name))
#else
#define MARK__IS_ON(name) (__builtin_expect(MARK__FLAG_VALUE(name), 0) != 0)
#endif

#endif
