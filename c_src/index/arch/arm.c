/* Decodes Arm and Thumb-2 code for the index. What it says of an instruction agrees with arch/arm/lift.py.
 *
 * Each instruction is decoded without its condition, so that mnemonics need no unpicking. capstone never sees an IT
 * instruction, whose state it would carry into unrelated code.
 */
#include "thumb.h"

enum { ALWAYS = 14, LONGEST_NAME = 32 };

static const char CONDITIONAL_BRANCHES[] = "beq bne bhs blo bmi bpl bvs bvc bhi bls bge blt bgt ble bal bnv";
static const char HAS_TRAITS[] = "udf bkpt trap dmb dsb isb mcr svc clrex lda* stl* ldrex* strex*";

static bool is_thumb(const struct decoder *decoder) { return decoder->isa->mode & CS_MODE_THUMB; }

static void classify_branch(const char *name, const char *operands, struct decoded *decoded)
{
    struct shape *shape = &decoded->shape;
    bool is_call = is_among(name, "bl blx");
    if (last_number(operands, &decoded->value))
        shape->flow = is_call ? FLOW_CALL : FLOW_JUMP;
    else
        shape->flow = is_call ? FLOW_INDIRECT_CALL : strcmp(operands, "lr") ? FLOW_INDIRECT_JUMP : FLOW_RETURN;
    shape->flags = is_among(name, "b bl blx bx") ? 0 : ROW_CONDITIONAL;
    shape->is_unusual = is_among(name, "blx bx cbz cbnz");
}

/* Classify an instruction that has the pc among its operands. */
static void classify_use_of_pc(const char *name, const char *operands, uint64_t pc, struct decoded *decoded)
{
    struct shape *shape = &decoded->shape;
    uint64_t distance;
    shape->is_unusual = true;
    if (is_among(name, "tbb tbh")) {
        shape->flow = FLOW_INDIRECT_JUMP;
        shape->table_entry_size = !starts_with(operands, "[pc") ? 0 : strcmp(name, "tbb") ? 2 : 1;
    } else if (!strcmp(name, "pop")) {
        shape->flow = FLOW_RETURN;
    } else if (starts_with(operands, "pc") || !is_among(name, "add* sub* adr ldr ldrb ldrh ldrsb ldrsh vldr") ||
               strstr(operands, "]!") || strstr(operands, "], ")) {
        shape->flow = FLOW_RETURN_OR_JUMP; /* It may also be neither. */
    } else if (!strcmp(name, "adr") && last_number(operands, &distance)) {
        shape->flags = ROW_HAS_OPERAND | ROW_FORMS_ADDRESS;
        decoded->value = (uint32_t)((pc & ~UINT64_C(3)) + distance) & ~UINT64_C(1);
    }
}

static void classify(const struct decoder *decoder, const cs_insn *instruction, struct decoded *decoded)
{
    char name[LONGEST_NAME] = {0};
    const char *operands = instruction->op_str;
    struct shape *shape = &decoded->shape;
    uint64_t constant;
    for (size_t at = 0; at + 1 < sizeof name && instruction->mnemonic[at] && instruction->mnemonic[at] != '.'; at++)
        name[at] = instruction->mnemonic[at];
    shape->is_unusual = is_among(name, HAS_TRAITS);
    shape->is_fragile = is_among(name, "clrex ldrex* ldaex* strex* stlex*");
    if (is_among(name, "b bl blx bx cbz cbnz") || is_among(name, CONDITIONAL_BRANCHES))
        classify_branch(name, operands, decoded);
    else if (is_among(name, "adr tbb tbh") || strstr(operands, "pc"))
        classify_use_of_pc(name, operands, instruction->address + (is_thumb(decoder) ? 4 : 8), decoded);
    else if (!strcmp(name, "nop") ||
             (!strcmp(name, "mov") && (!strcmp(operands, "r8, r8") || !strcmp(operands, "r0, r0"))))
        shape->flags = ROW_PADDING;
    else if (last_number(operands, &constant))
        shape->constant = (uint32_t)constant;
}

/* Decode one instruction. `unconditional` has its first bytes with any condition removed. */
static bool decode_one(struct decoder *decoder, struct code code, const uint8_t *unconditional, struct decoded *decoded)
{
    const struct shape *known = known_shape(decoder, code);
    if (known) {
        *decoded = (struct decoded){.shape = *known};
        return true;
    }
    const cs_insn *instruction =
        disassemble(decoder, (struct code){unconditional, code.size < 4 ? code.size : 4, code.address});
    if (!instruction)
        return false;
    struct shape *shape = &decoded->shape;
    *decoded = (struct decoded){.shape.size = instruction->size};
    classify(decoder, instruction, decoded);
    if (shape->flow != FLOW_JUMP && shape->flow != FLOW_CALL && !(shape->flags & ROW_HAS_OPERAND))
        remember_shape(decoder, code, shape->size, shape);
    return true;
}

static size_t decode_arm(struct decoder *decoder, struct code code, struct decoded group[MOST_IN_GROUP])
{
    if (code.size < 4)
        return 0;
    bool is_conditional = code.bytes[3] >> 4 < ALWAYS;
    uint8_t bytes[] = {code.bytes[0], code.bytes[1], code.bytes[2], code.bytes[3]};
    if (is_conditional)
        bytes[3] = ALWAYS << 4 | (bytes[3] & 15);
    if (!decode_one(decoder, code, bytes, &group[0]))
        return 0;
    group[0].shape.flags |= is_conditional ? ROW_CONDITIONAL : 0;
    return 1;
}

static size_t decode_thumb(struct decoder *decoder, struct code code, struct decoded group[MOST_IN_GROUP])
{
    if (code.size < 2)
        return 0;
    if (!is_it(read_unsigned(code.bytes, 2)))
        return decode_one(decoder, code, code.bytes, &group[0]);
    size_t count = 1 + LONGEST_IT_BLOCK - __builtin_ctz(code.bytes[0] & 15);
    group[0] = (struct decoded){.shape = {.size = 2, .is_unusual = true}};
    for (size_t at = 1; at < count; at++) {
        code = code_after(code, group[at - 1].shape.size);
        if (code.size < 2 || is_it(read_unsigned(code.bytes, 2)) || !decode_one(decoder, code, code.bytes, &group[at]))
            return 0;
        group[at].shape.flags |= ROW_CONDITIONAL | ROW_CONTINUES;
        group[at].shape.is_unusual = true;
    }
    return count;
}

/* Give the address of each movt, in either mode, that loads the upper half of an address that is near. */
static void give_high_halves(struct index *index, struct code code, const struct wanted *wanted)
{
    struct near near = {wanted, ANCHOR_REACH + 0xffff, FIELD_REACH};
    for (size_t at = 0; at + 4 <= code.size; at += 2) {
        uint64_t word = read_unsigned(code.bytes + at, 4);
        uint64_t arm = (word >> 4 & 0xf000) | (word & 0xfff);
        uint64_t thumb = (word & 15) << 12 | (word & 0x400) << 1 | (word >> 20 & 0x700) | (word >> 16 & 0xff);
        if (((word & 0x0ff00000) == 0x03400000 && is_near(near, arm << 16)) ||
            ((word & 0x8000fbf0) == 0xf2c0 && is_near(near, thumb << 16)))
            give(index, code.address + at);
    }
}

static void give_mentions(struct index *index, const struct isa *isa, struct code code, const struct wanted *wanted)
{
    for (size_t at = 0; at < wanted->origin_count; at++) {
        give_fields(index, isa, code, (struct near){wanted, ANCHOR_REACH, FIELD_REACH}, &wanted->origins[at]);
        if (!wanted->origins[at])
            give_high_halves(index, code, wanted);
    }
    give_fields(index, isa, code, (struct near){wanted, 2 * ANCHOR_REACH, ANCHOR_REACH}, NULL);
}

/* Without V8, capstone does not know `dmb ishld`, `lda` or `stl`. */

static void give_arm_branches(struct index *index, struct code code, uint64_t target)
{
    for (size_t at = -code.address % 4; at + 4 <= code.size; at += 4) {
        uint64_t word = read_unsigned(code.bytes + at, 4), half = word >> 28 == 15 ? word >> 23 & 2 : 0; /* of a blx */
        if ((word >> 25 & 7) == 5 && code.address + at + 8 + 4 * sign_extended(word, 24) + half == target)
            give(index, code.address + at);
    }
}

const struct isa arm_isa = {
    .name = "arm",
    .family = CS_ARCH_ARM,
    .mode = CS_MODE_ARM | CS_MODE_V8,
    .alignment = 4,
    .address_mask = UINT32_MAX,
    .decode = decode_arm,
    .give_mentions = give_mentions,
    .give_branches = give_arm_branches,
};

const struct isa thumb_isa = {
    .name = "thumb",
    .family = CS_ARCH_ARM,
    .mode = CS_MODE_THUMB | CS_MODE_V8,
    .alignment = 2,
    .nearby = SHORT_REACH,
    .address_mask = UINT32_MAX,
    .decode = decode_thumb,
    .give_mentions = give_mentions,
    .give_branches = give_thumb_branches,
    .scan = scan_wide_branches,
    .raw_scan = &thumb_raw_scan,
};
