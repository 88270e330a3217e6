/* Finds unwind entries, and follows their rules just far enough to learn how deep the stack is at one instruction. */
#include "internal.h"

enum {
    ADVANCE_LOC1 = 0x02,
    ADVANCE_LOC4 = 0x04,
    REMEMBER_STATE = 0x0a,
    RESTORE_STATE = 0x0b,
    DEF_CFA = 0x0c,
    DEF_CFA_REGISTER = 0x0d,
    DEF_CFA_OFFSET = 0x0e,
    DEF_CFA_EXPRESSION = 0x0f,
    DEF_CFA_SF = 0x12,
    DEF_CFA_OFFSET_SF = 0x13,
    ADVANCE_LOC = 0x40, /* These three have their first operand in their low six bits. */
    OFFSET = 0x80,
    RESTORE = 0xc0,
    MOST_REMEMBERED = 64,
};

/* The operands of each opcode: u and s are unsigned and signed LEB128, e is an expression, and a digit is a size. */
static const char *const OPERANDS[256] = {
    [0x00] = "",   [0x02] = "1",  [0x03] = "2",  [0x04] = "4",  [0x05] = "uu", [0x06] = "u",  [0x07] = "u",
    [0x08] = "u",  [0x09] = "uu", [0x0a] = "",   [0x0b] = "",   [0x0c] = "uu", [0x0d] = "u",  [0x0e] = "u",
    [0x0f] = "e",  [0x10] = "ue", [0x11] = "us", [0x12] = "us", [0x13] = "s",  [0x14] = "uu", [0x15] = "us",
    [0x16] = "ue", [0x2d] = "",   [0x2e] = "u",  [0x2f] = "uu", [0x40] = "",   [0x80] = "u",  [0xc0] = "",
};

enum { TABLE_HEAD_SIZE = 12, TABLE_ROW_SIZE = 8, FDE_HEAD_SIZE = 13, PC_RELATIVE_4 = 0x1b };

#define NO_REGISTER UINT64_MAX

/* The frame address (CFA) is the sum of a register and an offset. */
struct frame_address {
    uint64_t base, offset;
};

/* Read an operand and move past it. Returns false if it is cut short. */
static bool read_operand(struct code *rules, char kind, uint64_t *value)
{
    size_t size = 0;
    *value = 0;
    if (kind <= '9') {
        size = kind - '0';
        if (size > rules->size)
            return false;
        *value = read_unsigned(rules->bytes, size);
    } else {
        do {
            if (size == rules->size || size == 10)
                return false;
            *value |= (uint64_t)(rules->bytes[size] & 0x7f) << 7 * size;
        } while (rules->bytes[size++] & 0x80);
        if (kind == 's' && size < 10)
            *value = sign_extended(*value, 7 * size);
    }
    *rules = code_after(*rules, kind == 'e' ? address_after(size, *value) : size);
    return true;
}

static struct frame_address changed(struct frame_address rule, unsigned opcode, const uint64_t *operands,
                                    int64_t data_unit)
{
    switch (opcode) {
    case DEF_CFA:
        return (struct frame_address){operands[0], operands[1]};
    case DEF_CFA_SF:
        return (struct frame_address){operands[0], operands[1] * data_unit};
    case DEF_CFA_REGISTER:
        return (struct frame_address){operands[0], rule.offset};
    case DEF_CFA_OFFSET:
        return (struct frame_address){rule.base, operands[0]};
    case DEF_CFA_OFFSET_SF:
        return (struct frame_address){rule.base, operands[0] * data_unit};
    case DEF_CFA_EXPRESSION:
        return (struct frame_address){NO_REGISTER, rule.offset};
    default:
        return rule;
    }
}

int64_t stack_depth_in(const struct frame *frame, uint64_t stack_register, uint64_t address)
{
    struct code rules = frame->initial_rules, later_rules = frame->rules;
    struct frame_address rule = {NO_REGISTER, 0}, remembered[MOST_REMEMBERED];
    size_t remembered_count = 0;
    bool has_rules = false;
    for (uint64_t location = frame->code.start; (rules.size || later_rules.size) && location <= address;) {
        if (!rules.size) {
            rules = later_rules;
            later_rules.size = 0;
        }
        unsigned first = rules.bytes[0], opcode = first & RESTORE ? first & RESTORE : first;
        uint64_t operands[2] = {first & ~RESTORE, 0};
        rules = code_after(rules, 1);
        if (!OPERANDS[opcode] || (opcode == REMEMBER_STATE && remembered_count == MOST_REMEMBERED))
            return DEPTH_UNKNOWN;
        for (unsigned at = 0; OPERANDS[opcode][at]; at++)
            if (!read_operand(&rules, OPERANDS[opcode][at], &operands[at]))
                return DEPTH_UNKNOWN;
        if (opcode == ADVANCE_LOC || (opcode >= ADVANCE_LOC1 && opcode <= ADVANCE_LOC4)) {
            location = address_after(location, operands[0] * frame->code_unit);
            continue;
        }
        has_rules |= opcode != 0;
        if (opcode == REMEMBER_STATE)
            remembered[remembered_count++] = rule;
        else if (opcode == RESTORE_STATE && remembered_count)
            rule = remembered[--remembered_count];
        else
            rule = changed(rule, opcode, operands, frame->data_unit);
    }
    if (!has_rules)
        return DEPTH_UNKNOWN;
    return rule.base == stack_register && rule.offset <= INT64_MAX ? (int64_t)rule.offset : DEPTH_NOT_FROM_STACK;
}

int64_t index_stack_depth(const uint8_t *instructions, size_t size, uint64_t code_unit, int64_t data_unit,
                          uint64_t stack_register, uint64_t offset)
{
    struct frame frame = {.rules = {instructions, size, 0}, .code_unit = code_unit, .data_unit = data_unit};
    return stack_depth_in(&frame, stack_register, offset);
}

/* Return the CIE or the FDE at an address without its length, or nothing if it is shorter than `least`. */
static struct code entry_at(struct index *index, uint64_t address, size_t least)
{
    struct code entry = code_at(index, address);
    uint64_t size = entry.size >= 4 ? read_unsigned(entry.bytes, 4) : 0;
    entry = code_after(entry, 4);
    entry.size = least <= size && size <= entry.size ? size : 0;
    return entry;
}

/* Read a CIE into a frame. Returns false unless its FDEs hold nothing but pc-relative addresses of four bytes. */
static bool read_common_entry(struct index *index, uint64_t address, struct frame *frame)
{
    static const char head[] = "\0\0\0\0\1zR"; /* the identifier, the version and the augmentation */
    struct code entry = entry_at(index, address, sizeof head);
    if (!entry.size || memcmp(entry.bytes, head, sizeof head))
        return false;
    entry = code_after(entry, sizeof head);
    uint64_t return_column, augmentation;
    if (!read_operand(&entry, 'u', &frame->code_unit) || !read_operand(&entry, 's', &frame->data_unit) ||
        !read_operand(&entry, '1', &return_column) || !read_operand(&entry, '2', &augmentation))
        return false;
    frame->initial_rules = entry;
    return augmentation == (PC_RELATIVE_4 << 8 | 1); /* Its length comes first. */
}

bool find_frame(struct index *index, uint64_t address, struct frame *frame)
{
    uint64_t origin = index->facts.frame_origin, count = index->facts.frame_count;
    struct code table = code_at(index, address_after(origin, TABLE_HEAD_SIZE));
    if (!count || count > table.size / TABLE_ROW_SIZE)
        return false;
    const uint8_t *row = table.bytes;
    for (size_t half; count > 1; count -= half) {
        half = count / 2;
        row += origin + read_distance(row + half * TABLE_ROW_SIZE) <= address ? half * TABLE_ROW_SIZE : 0;
    }
    /* An FDE has the distance back to its CIE, its code's address and size, and the length of its augmentation. */
    struct code entry = entry_at(index, origin + read_distance(row + 4), FDE_HEAD_SIZE);
    if (!entry.size || entry.bytes[FDE_HEAD_SIZE - 1])
        return false;
    frame->code.start = entry.address + 4 + read_distance(entry.bytes + 4);
    frame->code.end = address_after(frame->code.start, read_unsigned(entry.bytes + 8, 4));
    frame->rules = code_after(entry, FDE_HEAD_SIZE);
    return frame->code.start <= address && address < frame->code.end &&
           read_common_entry(index, entry.address - read_unsigned(entry.bytes, 4), frame);
}

uint64_t start_of_next_frame(struct index *index, const struct frame *frame)
{
    struct code entry = entry_at(index, frame->rules.address + frame->rules.size, FDE_HEAD_SIZE);
    bool is_common = entry.size && !read_unsigned(entry.bytes, 4);
    return entry.size && !is_common ? entry.address + 4 + read_distance(entry.bytes + 4) : UINT64_MAX;
}
