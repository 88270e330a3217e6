/* The code index: a library in the markpatch process that decodes and scans a module's code, so that Python need not.
 *
 * This header has all that it shares with Python; markpatch/layouts/index.py is generated from it. The index reports
 * facts and guesses, and decides nothing. No byte of a module is trusted, and no address.
 *
 * A function that returns `int64_t` writes its answer to the buffer of `index_set_output`, and returns the answer's
 * size in bytes. If that is more than the buffer holds, the call must be made again with a larger one. The result is
 * INDEX_NO_MEMORY if memory has run out, now or earlier. Unless a comment says otherwise, an answer is 64-bit
 * addresses.
 */
#ifndef MARKPATCH_INDEX_H
#define MARKPATCH_INDEX_H

#include <stddef.h>
#include <stdint.h>

#define INDEX_PUBLIC __attribute__((visibility("default")))

enum { INDEX_NO_MEMORY = -1 };
enum { DEPTH_NOT_FROM_STACK = -1, DEPTH_UNKNOWN = -2 };
enum { NO_ISA = 255 };       /* in place of an instruction set's number: the bytes are data */
enum { MOST_PADDING = 64 };  /* the bytes of padding after a range that its listing includes at most */

/* What an instruction is to the range that it was listed in. Python selects rows by these bits. */
enum role {
    ROLE_RETURN = 1,
    ROLE_INDIRECT_JUMP = 2, /* a rare form has ROLE_RETURN as well, and only lifting it tells which it is */
    ROLE_JUMP_INSIDE = 4,
    ROLE_FRAGILE = 8, /* added code near it may break it: it may be an exclusive access, or use scalable vectors */
    ROLE_JUMP_OUT = 16,
    ROLE_CALL = 32,
    ROLE_CALL_INSIDE = 64, /* comes with ROLE_CALL, if the target is in the range and is not its start */
    ROLE_UNUSUAL = 128,    /* the row does not tell all of its control flow, its traits or its use of the pc */
};

enum row_flag {
    ROW_CONDITIONAL = 1,
    ROW_PADDING = 2,
    ROW_LANDING_PAD = 4,
    ROW_STOPS = 8,
    ROW_HAS_OPERAND = 16,   /* `value` is the address that a pc-relative operand names */
    ROW_FORMS_ADDRESS = 32, /* it computes that address, and does not access it */
    ROW_CONTINUES = 64,     /* its meaning depends on the instructions before it, as in a conditional block */
};

/* One instruction of a listing. */
struct row {
    uint64_t value;  /* the target of a direct branch, or see ROW_HAS_OPERAND */
    uint32_t offset; /* from the start of the range */
    uint8_t size, roles, flags;
    uint8_t field; /* where in the instruction the distance to `value` is, if it has whole bytes of its own; or 0 */
};

/* The answer of `index_list`. The rows of the range follow it, and then those of the padding behind the range. */
struct listing_head {
    uint64_t undecodable; /* where the listing ends early, if `is_cut` */
    uint32_t count;       /* of the rows of the range itself */
    uint16_t is_cut;
    uint16_t has_stray_jump; /* whether a jump leads to an address in the range at which no row starts */
};

/* The answer of `index_targets`. The targets follow it, the pinned ones first. */
struct targets_head {
    uint64_t pinned_count;
    uint32_t takes_label;    /* whether the function forms an address in itself */
    uint32_t has_other_jump; /* whether it may have an indirect jump other than through a table that follows the jump */
};

/* The addresses of capstone's functions, from the library that Python has loaded. */
struct capstone_calls {
    uint64_t open, option, malloc, disasm_iter, free, close;
};

/* From `address` up to the next mapping, the bytes are code of one instruction set, or data. */
struct mapping {
    uint64_t address, isa;
};

/* Bytes of the module. `bytes` is a pointer, which must stay valid for as long as the index lives. */
struct contents {
    uint64_t address, size, bytes;
};

struct address_range {
    uint64_t start, end;
};

struct module_facts {
    uint64_t got;       /* the address that constants in the code may count from, or 0 */
    uint64_t mode_mask; /* the bits of a code pointer that choose the instruction set */
    uint64_t is_position_independent;
    uint64_t frame_origin, frame_count; /* the address of an .eh_frame_hdr of the usual form, and its number of rows */
};

/* What `index_outline` has to know of an instruction set's calls and jumps. */
struct outline_terms {
    uint64_t jump_size;      /* a run has at least this many bytes */
    uint64_t stack_register; /* its number in DWARF */
    uint64_t entry_depth;    /* the distance from the stack pointer up to the caller's, as a function begins */
};

enum point_kind { POINT_ENTRY, POINT_RETURN, POINT_TAIL_JUMP, POINT_COLD_PART, POINT_CHOSEN };
enum { LONGEST_RUN = 28 };

/* An item of an outline. If it has a run, the listing of that follows it: a struct listing_head and its rows. */
struct outline_point {
    uint64_t address; /* of the instruction, or of the cold part */
    uint64_t target;  /* of a tail jump */
    uint64_t run_start;
    uint8_t kind;
    uint8_t run_size;         /* 0 if it needs none, or lies in the run of an earlier point */
    uint8_t listing_size;     /* in bytes */
    uint8_t run_moves_freely; /* whether no instruction of the run depends on its own address */
    uint8_t code[LONGEST_RUN];
};

struct index;

/* Return the number by which the other functions know an instruction set, or NO_ISA. */
INDEX_PUBLIC unsigned index_isa(const char *name);

/* Store the first `most` offsets at which a needle lies in some bytes, and return how many there are. */
INDEX_PUBLIC size_t index_find(const uint8_t *bytes, size_t size, const uint8_t *needle, size_t length,
                               uint64_t *offsets, size_t most);

/* From the word at `*at` of an .eh_frame, move past each FDE whose CIE is marked in `is_usual_common`, which has a byte
 * for each word. Store the index of each one's word with the distance to its code, and return how many there are. */
INDEX_PUBLIC size_t index_list_plain_frames(const uint32_t *words, size_t count, const uint8_t *is_usual_common,
                                            size_t *at, uint32_t *places);

/* Add an amount to the words at some indexes, or to those whose values are at least `low` and less than `high`. */
INDEX_PUBLIC void index_add_to_words(uint32_t *words, const uint32_t *places, size_t count, uint32_t amount);
INDEX_PUBLIC void index_add_to_words_between(int32_t *words, size_t count, int64_t low, int64_t high, uint32_t amount);

/* Return whether the words at some indexes, or with NULL the first ones, exceed those of another array by an amount. */
INDEX_PUBLIC int index_words_differ_by(const uint32_t *words, const uint32_t *others, const uint32_t *places,
                                       size_t count, uint32_t amount);

/* Return a new index, or NULL. */
INDEX_PUBLIC struct index *index_new(const struct capstone_calls *capstone);
INDEX_PUBLIC void index_free(struct index *index);

/* The buffer must be aligned for 64-bit numbers. */
INDEX_PUBLIC void index_set_output(struct index *index, void *buffer, size_t size);

/* Replace the mappings with a copy of these, which are in order of address. */
INDEX_PUBLIC int64_t index_set_mappings(struct index *index, const struct mapping *mappings, size_t count);

/* These four read only the `size` bytes of `code`, which lie at `start`. */

/* Decode the first `length` bytes linearly, skipping data. The answer is a struct listing_head and its rows. */
INDEX_PUBLIC int64_t index_list(struct index *index, unsigned isa, const uint8_t *code, size_t size, uint64_t start,
                                uint64_t length);

/* Find the places that may form an address near one of the sorted `addresses`, erring toward too many. A field may
 * count from the pc, or from one of the `origins`. */
INDEX_PUBLIC int64_t index_mentions(struct index *index, unsigned isa, const uint8_t *code, size_t size, uint64_t start,
                                    const uint64_t *addresses, size_t count, const uint64_t *origins,
                                    size_t origin_count);

/* Give the start of everything that looks like a direct call or jump to a target, of any reach. */
INDEX_PUBLIC int64_t index_branch_guesses(struct index *index, unsigned isa, const uint8_t *code, size_t size,
                                          uint64_t start, uint64_t target);

/* Give the value from each piece of code that may be loading the GOT's address. */
INDEX_PUBLIC int64_t index_got_guesses(struct index *index, unsigned isa, const uint8_t *code, size_t size,
                                       uint64_t start);

/* Return the distance from the stack pointer up to the caller's, by some call frame instructions, at an offset in their
 * code. The result may also be DEPTH_NOT_FROM_STACK or DEPTH_UNKNOWN. */
INDEX_PUBLIC int64_t index_stack_depth(const uint8_t *instructions, size_t size, uint64_t code_unit, int64_t data_unit,
                                       uint64_t stack_register, uint64_t offset);

/* The rest are about the whole module, which has to be described first, once. Both arrays are in order of address. */
INDEX_PUBLIC int64_t index_describe(struct index *index, const struct module_facts *facts,
                                    const struct contents *segments, size_t segment_count,
                                    const struct address_range *code, size_t code_count);

/* Note addresses at which functions start. Neighbouring code is decoded from those. */
INDEX_PUBLIC void index_add_starts(struct index *index, const uint64_t *pointers, size_t count);

/* Do the same for the table of .eh_frame_hdr, whose rows are two 32-bit distances from `origin`. The first is used. */
INDEX_PUBLIC void index_add_table_starts(struct index *index, const uint8_t *table, size_t size, uint64_t origin);

/* Pin addresses: note that something other than a direct branch may lead there. */
INDEX_PUBLIC void index_pin(struct index *index, const uint64_t *pointers, size_t count);

/* Pin the value of each aligned word of 4 or 8 bytes in a range, plus `origin`. */
INDEX_PUBLIC void index_pin_words(struct index *index, uint64_t start, uint64_t end, unsigned word_size,
                                  uint64_t origin);

/* Pin the value of the word at each of some addresses. */
INDEX_PUBLIC void index_pin_words_at(struct index *index, const uint64_t *addresses, size_t count, unsigned word_size);

/* Give the branch targets in and near the parts of a function. The answer is a struct targets_head and addresses. */
INDEX_PUBLIC int64_t index_targets(struct index *index, unsigned isa, uint64_t entry, const struct address_range *parts,
                                   size_t count);

/* Outline a function whose first part starts with its entry. The answer is a struct outline_point for each cold part
 * that was not given, then for its entry, and then for each exit. It is empty unless the function is ordinary, as
 * outline.c defines that. */
INDEX_PUBLIC int64_t index_outline(struct index *index, unsigned isa, const struct outline_terms *terms,
                                   const struct address_range *parts, size_t count);

/* Outline some functions that have one part each. The answer is their outlines, and `ends` gets where each ends.
 *
 * If any instructions are `chosen`, the entries and the exits get no runs, and those instructions follow as points that
 * do. They must be in order, and so must the functions, which must not overlap. */
INDEX_PUBLIC int64_t index_outline_each(struct index *index, unsigned isa, const struct outline_terms *terms,
                                        const struct address_range *functions, size_t count,
                                        const uint64_t *chosen, size_t chosen_count, uint64_t *ends);

/* Give the end of everything that may be a direct branch to a target, which `index_targets` must have given and not
 * pinned. An end may be given twice. */
INDEX_PUBLIC int64_t index_branches_to(struct index *index, unsigned isa, uint64_t target);

/* Give the addresses in a range that are pinned, or that bytes which look like a long branch lead to. */
INDEX_PUBLIC int64_t index_guesses(struct index *index, unsigned isa, uint64_t start, uint64_t end);

/* These are for code that cannot be told from data. They answer nothing for a set that `index_scans_raw` denies. */

INDEX_PUBLIC int index_scans_raw(unsigned isa);

/* Give the addresses in a range that a short branch, a table or a computed address may lead to. */
INDEX_PUBLIC int64_t index_raw_targets(struct index *index, unsigned isa, uint64_t start, uint64_t end);

/* Give the address itself if an instruction may load a constant that starts there. */
INDEX_PUBLIC int64_t index_raw_constant(struct index *index, unsigned isa, uint64_t address);

/* Give the address itself if the function there may form the address of one of its labels. */
INDEX_PUBLIC int64_t index_raw_takes_label(struct index *index, unsigned isa, uint64_t address);

/* Give the starts of the last instructions in a range, if they run on into one at its end. Data may end at any of the
 * `targets`. The first start is sure to be outside any conditional block. */
INDEX_PUBLIC int64_t index_raw_starts(struct index *index, unsigned isa, uint64_t start, uint64_t end,
                                      const uint64_t *targets, size_t count);

#endif
