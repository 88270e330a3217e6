/* What the files of the code index share, and the interface that each instruction set implements in arch/. */
#ifndef MARKPATCH_INDEX_INTERNAL_H
#define MARKPATCH_INDEX_INTERNAL_H

#include <capstone/capstone.h>
#include <stdbool.h>
#include <string.h>

#include "index.h"

enum { MOST_ISAS = 8, MOST_IN_GROUP = 5, LONGEST_KEY = 7 };

/* Some bytes and the address at which they lie. */
struct code {
    const uint8_t *bytes;
    size_t size;
    uint64_t address;
};

/* Where control goes after an instruction. */
enum flow {
    FLOW_NEXT,
    FLOW_JUMP,
    FLOW_CALL,
    FLOW_INDIRECT_JUMP,
    FLOW_INDIRECT_CALL,
    FLOW_RETURN,
    FLOW_RETURN_OR_JUMP,
};

/* What is true of an instruction wherever it lies, and whatever its distances and constants are. */
struct shape {
    uint8_t size, flow, flags, field; /* `flags` and `field` are those of its row */
    bool is_unusual : 1, is_fragile : 1;
    bool adds_constant : 1;                   /* it may add its constant to the GOT's address */
    uint8_t table_entry_size;                 /* if it jumps through a table that follows it; see mark_inline_table */
    uint8_t constant_at[2], constant_size[2]; /* its constants that have whole bytes; a size of 0 means none */
    uint32_t constant;                        /* a constant that has not, or 0 */
};

/* One instruction at its address. */
struct decoded {
    struct shape shape;
    uint64_t value; /* as in its row */
};

/* A shape, and the leading bytes of the instructions that have it. */
struct known_shape {
    uint64_t key;
    struct shape shape;
};

/* capstone takes 0.6 microseconds for an instruction, and compilers repeat themselves. So it is asked once a shape. */
enum { SLOT_BITS = 17, MOST_SHAPES = UINT16_MAX };
struct decoder {
    const struct isa *isa;
    csh handle;
    cs_insn *instruction;
    bool (*disasm_iter)(csh, const uint8_t **, size_t *, uint64_t *, cs_insn *);
    uint8_t key_lengths[1 << 16]; /* by an instruction's first two bytes: bit N is set if a key has had N bytes */
    uint16_t slots[1 << SLOT_BITS]; /* an open hash table: one more than an index into `shapes`, or 0 */
    size_t shape_count;
    struct known_shape shapes[MOST_SHAPES];
};

/* What `index_mentions` looks for. */
struct wanted {
    const uint64_t *addresses, *origins;
    size_t count, origin_count;
};

/* How an instruction set finds targets in code that cannot be told from data. index.h describes the last two. */
struct raw_scan {
    void (*mark_module)(struct index *); /* sets the marks from MARK_COMPUTED on */
    void (*give_short_targets)(struct index *, struct address_range);
    void (*give_starts)(struct index *, struct address_range, const uint64_t *targets, size_t count);
};

struct isa {
    const char *name;
    cs_arch family;
    cs_mode mode;
    bool needs_detail;
    unsigned alignment;
    unsigned nearby; /* how far the branches that `scan` leaves out can reach */
    uint64_t address_mask;

    /* Decode the first instruction, and any whose meaning depends on it. Return how many, or 0 if any is unknown. */
    size_t (*decode)(struct decoder *, struct code, struct decoded group[MOST_IN_GROUP]);
    void (*give_mentions)(struct index *, const struct isa *, struct code, const struct wanted *);
    void (*give_branches)(struct index *, struct code, uint64_t target); /* as `index_branch_guesses` does */

    /* These may be NULL. */
    void (*scan)(struct index *, struct code); /* calls note_far_branch and note_table for whatever looks like one */
    void (*give_got_guesses)(struct index *, struct code);
    const struct raw_scan *raw_scan;
};

extern const struct isa *const isas[];
extern const unsigned isa_count;

/* The index keeps one bit of each kind for each byte of the module. */
enum mark {
    MARK_START,    /* a function starts here */
    MARK_PINNED,   /* a pointer, a symbol, a constant or a table may lead here */
    MARK_FAR,      /* bytes that look like a long branch lead here */
    MARK_TABLE,    /* a table of offsets may start here */
    MARK_DECODED,  /* the byte has been decoded, or skipped as data */
    MARK_BOUNDARY, /* a decoded instruction starts here */
    MARK_JUMPED,   /* a decoded jump leads here */
    MARK_NAMED,    /* a decoded instruction calls this address, or forms it */

    MARK_COMPUTED,      /* a table branch or a computed address may lead here */
    MARK_CONSTANT,      /* an instruction may load a constant from here */
    MARK_GUESSED_START, /* a function seems to start here */
    MARK_TAKES_LABEL,   /* the function that seems to start here may form the address of one of its labels */
    MARK_COUNT,
};

struct segment {
    struct code contents;
    size_t words;    /* of each kind of mark */
    uint64_t *marks; /* MARK_COUNT times `words` */
};

/* A direct branch, in a chain of those whose targets have the same hash. */
struct branch {
    uint64_t target, end;
    size_t next; /* one more than its index, or 0 */
};

/* A growing array of rows. */
struct rows {
    struct row *items;
    size_t count, capacity;
};

struct index {
    struct capstone_calls capstone;
    struct decoder *decoders[MOST_ISAS];
    struct mapping *mappings;
    size_t mapping_count;
    bool has_failed; /* memory has run out, so marks may be missing */

    uint8_t *output;
    size_t output_size, output_used; /* `output_used` goes on counting beyond the size */

    struct module_facts facts;
    struct segment *segments, *recent_segment;
    size_t segment_count;
    struct code *blocks; /* the ranges of code */
    size_t block_count;
    uint64_t code_start, code_size; /* from the first block to the end of the last */

    bool is_scanned[MOST_ISAS], has_far_branches[MOST_ISAS], is_raw_scanned;
    bool keeps_far_branches; /* whether the scan in progress is to add to `branches` */
    struct branch *branches;
    size_t branch_count, branch_capacity;
    size_t *chains, chain_count;

    struct rows main_rows, cold_rows; /* of the function that is being outlined */
};

/* decoder.c */

/* Return an instruction set's decoder, or NULL if it cannot be had, which counts as a failure. */
struct decoder *decoder_of(struct index *index, unsigned isa);

/* Have capstone decode one instruction. The result lasts until the next call, and is NULL if it is unknown. */
const cs_insn *disassemble(struct decoder *decoder, struct code code);

/* Remember that every instruction with these first `length` bytes has a shape. */
void remember_shape(struct decoder *decoder, struct code code, unsigned length, const struct shape *shape);

/* Return the instruction set that the mappings give to an address, or else `usual`. Sets where that ends. */
unsigned mapped_isa(const struct index *index, uint64_t address, unsigned usual, uint64_t *end);

void *allocate(struct index *index, size_t count, size_t size);

/* Make room for one more item in a growing array. Returns NULL, and leaves the array as it is, on failure. */
void *grown(struct index *index, void *items, size_t count, size_t *capacity, size_t size);

/* text.c */

/* Return whether a word is one of some that are separated by spaces. One that ends with `*` is a prefix. */
bool is_among(const char *word, const char *choices);
bool starts_with(const char *text, const char *prefix);

/* Read the number after the last `#` of some operands. Returns false if there is none. */
bool last_number(const char *operands, uint64_t *number);

/* marks.c */

struct segment *search_segment(struct index *index, uint64_t address);
void mark_range(struct index *index, enum mark kind, uint64_t start, size_t size);
bool has_mark(struct index *index, enum mark kind, uint64_t address);

/* Return the module's bytes from an address to the end of its segment, which may be none. */
struct code code_at(struct index *index, uint64_t address);

/* Return the first address with a mark from `start` on, or `end` if there is none before that in its segment. */
uint64_t next_mark(struct index *index, enum mark kind, uint64_t start, uint64_t end);

/* Return the last address with a mark up to and including `address`, or else the start of its segment. */
uint64_t previous_mark(struct index *index, enum mark kind, uint64_t address);

/* Give each address in a range that has a mark among the bits of `any`, all those of `all`, and none of `none`. */
void give_marked(struct index *index, struct address_range range, unsigned any, unsigned all, unsigned none);

/* module.c */

/* Scan the raw bytes of all the code for long branches and tables, unless that has been done. */
void scan_module(struct index *index, unsigned isa);

/* Mark the targets of a table that lies among the code, whose entries count halfwords from the table's start.
 * It may end before its range does. */
void mark_inline_table(struct index *index, enum mark kind, struct address_range table, unsigned entry_size);

void add_branch(struct index *index, uint64_t end, uint64_t target);

/* frames.c */

/* An FDE of the form that compilers write for a function with no landing pads. */
struct frame {
    struct address_range code;
    struct code initial_rules, rules; /* the call frame instructions of its CIE, and its own */
    uint64_t code_unit, data_unit;
};

/* Find the FDE that covers an address, through the table of .eh_frame_hdr. Returns false unless it has that form. */
bool find_frame(struct index *index, uint64_t address, struct frame *frame);

/* Return where the code of the FDE after a frame's starts, supposing that it has the same form; or else UINT64_MAX. */
uint64_t start_of_next_frame(struct index *index, const struct frame *frame);

/* Do as `index_stack_depth` for an address in a frame's code. */
int64_t stack_depth_in(const struct frame *frame, uint64_t stack_register, uint64_t address);

/* mentions.c */

enum {
    FIELD_REACH = 256,   /* how far before an address its structure may start */
    ANCHOR_REACH = 4200, /* how far a section anchor may be from a variable, or a literal from its user */
};

/* The addresses from `before` bytes below to `after` bytes above any of the wanted ones. */
struct near {
    const struct wanted *wanted;
    uint64_t before, after;
};

bool is_near(struct near near, uint64_t address);

/* Give the address of each 32-bit field that leads near. It counts from `*origin`, or with none from its own end. */
void give_fields(struct index *index, const struct isa *isa, struct code code, struct near near,
                 const uint64_t *origin);

static inline uint64_t read_unsigned(const uint8_t *bytes, size_t size)
{
    uint64_t value = 0;
    memcpy(&value, bytes, size); /* every host is little-endian */
    return value;
}

/* Extend the low bits of a number with their sign. */
static inline uint64_t sign_extended(uint64_t value, unsigned bits)
{
    uint64_t sign = UINT64_C(1) << (bits - 1);
    return ((value & (sign - 1)) | (value & sign)) - 2 * (value & sign);
}

static inline uint64_t read_distance(const uint8_t *bytes) { return sign_extended(read_unsigned(bytes, 4), 32); }

/* Return the sum of an address and a size, or the highest address if that would wrap. */
static inline uint64_t address_after(uint64_t address, uint64_t size)
{
    return address + size < address ? UINT64_MAX : address + size;
}

static inline uint64_t address_before(uint64_t address, uint64_t size) { return address < size ? 0 : address - size; }

/* Return what is left of some code after a number of bytes. */
static inline struct code code_after(struct code code, uint64_t size)
{
    if (size >= code.size)
        return (struct code){code.bytes, 0, code.address + size};
    return (struct code){code.bytes + size, code.size - size, code.address + size};
}

static inline uint64_t shape_key(uint64_t bytes, unsigned length)
{
    return (bytes & ((UINT64_C(1) << 8 * length) - 1)) | (uint64_t)length << 56;
}

/* Return the slot that leads to a key, or else the empty one where it belongs. At least half of them are empty. */
static inline uint16_t *shape_slot(struct decoder *decoder, uint64_t key)
{
    size_t at = key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SLOT_BITS);
    while (decoder->slots[at] && decoder->shapes[decoder->slots[at] - 1].key != key)
        at = (at + 1) % (1 << SLOT_BITS);
    return &decoder->slots[at];
}

/* Return the remembered shape of the instruction that some code starts with, or NULL. */
static inline const struct shape *known_shape(struct decoder *decoder, struct code code)
{
    if (code.size < sizeof(uint64_t))
        return NULL;
    uint64_t bytes = read_unsigned(code.bytes, sizeof(uint64_t));
    for (unsigned lengths = decoder->key_lengths[bytes & 0xffff]; lengths; lengths &= lengths - 1) {
        unsigned slot = *shape_slot(decoder, shape_key(bytes, __builtin_ctz(lengths)));
        if (slot)
            return decoder->shapes[slot - 1].shape.size <= code.size ? &decoder->shapes[slot - 1].shape : NULL;
    }
    return NULL;
}

static inline void give_bytes(struct index *index, const void *bytes, size_t size)
{
    if (index->output_used + size <= index->output_size)
        memcpy(index->output + index->output_used, bytes, size);
    index->output_used += size;
}

/* Add an address to the answer. */
static inline void give(struct index *index, uint64_t address) { give_bytes(index, &address, sizeof address); }

/* End an answer, and return the result of the public function that has made it. */
static inline int64_t finish_answer(struct index *index)
{
    size_t size = index->output_used;
    index->output_used = 0;
    return index->has_failed ? INDEX_NO_MEMORY : (int64_t)size;
}

static inline struct segment *segment_at(struct index *index, uint64_t address)
{
    struct segment *recent = index->recent_segment;
    return recent && address - recent->contents.address < recent->contents.size ? recent
                                                                                : search_segment(index, address);
}

static inline uint64_t *marks_of(const struct segment *segment, enum mark kind)
{
    return segment->marks + kind * segment->words;
}

static inline void set_mark(struct index *index, enum mark kind, uint64_t address)
{
    struct segment *segment = segment_at(index, address);
    if (segment) {
        uint64_t offset = address - segment->contents.address;
        marks_of(segment, kind)[offset / 64] |= UINT64_C(1) << offset % 64;
    }
}

static inline bool is_among_code(const struct index *index, uint64_t address)
{
    return address - index->code_start < index->code_size;
}

/* Mark an address, unless it is before or after all the code. */
static inline void mark_code(struct index *index, enum mark kind, uint64_t address)
{
    if (is_among_code(index, address))
        set_mark(index, kind, address);
}

/* Note bytes that look like a long direct branch, given the address of their end. */
static inline void note_far_branch(struct index *index, uint64_t end, uint64_t target)
{
    if (!index->keeps_far_branches)
        mark_code(index, MARK_FAR, target);
    else if (is_among_code(index, target) && !has_mark(index, MARK_START, target)) /* Most are calls. */
        add_branch(index, end, target);
}

/* Note an address that code may use as a table of 32-bit offsets from the table itself. */
static inline void note_table(struct index *index, uint64_t address)
{
    struct segment *recent = index->recent_segment;
    set_mark(index, MARK_TABLE, address);
    index->recent_segment = recent; /* The next address is more likely to be in code. */
}

#endif
