/* Decodes and scans AArch64 code for the index. What it says of an instruction agrees with arch/aarch64/lift.py. */
#include "../internal.h"

enum { SIZE = 4, PAGE = 4096 };

static const char HAS_TRAITS[] = "dmb dsb isb svc clrex brk udf hlt swp* cas* "
                                 "lda* ldx* ldl* stl* stx* stadd* ldclr* stclr* ldeor* steor* ldset* stset* "
                                 "ldsm* stsm* ldum* stum*";

/* Return whether some operands name a scalable vector or a predicate register. */
static bool has_scalable_register(const char *operands)
{
    for (const char *at = operands; *at; at++)
        if ((*at == 'z' || *at == 'p') && at[1] >= '0' && at[1] <= '9')
            return true;
    return false;
}

static void classify(const cs_insn *instruction, uint32_t word, struct decoded *decoded)
{
    const char *name = instruction->mnemonic;
    struct shape *shape = &decoded->shape;
    shape->is_fragile = is_among(name, "clrex ldx* ldax* stx* stlx*") || has_scalable_register(instruction->op_str);
    shape->is_unusual = shape->is_fragile || is_among(name, HAS_TRAITS);
    if (starts_with(name, "ret")) {
        shape->flow = FLOW_RETURN;
    } else if (is_among(name, "b bl b.* bc.* cbz cbnz tbz tbnz")) {
        shape->flow = strcmp(name, "bl") ? FLOW_JUMP : FLOW_CALL;
        shape->flags = is_among(name, "b bl") ? 0 : ROW_CONDITIONAL;
        shape->is_unusual = !last_number(instruction->op_str, &decoded->value) || name[0] != 'b';
    } else if (is_among(name, "br bra* blr blra*")) {
        shape->flow = name[1] == 'l' ? FLOW_INDIRECT_CALL : FLOW_INDIRECT_JUMP;
        shape->is_unusual = true;
    } else if (!strcmp(name, "nop") || !word) {
        shape->flags = ROW_PADDING;
    } else if (is_among(name, "bti paciasp pacibsp")) {
        shape->flags = ROW_LANDING_PAD;
    } else if (is_among(name, "adr adrp") || (word & 0x3b000000) == 0x18000000) { /* The last loads a literal. */
        shape->flags = ROW_HAS_OPERAND | (strcmp(name, "adr") ? 0 : ROW_FORMS_ADDRESS);
        shape->is_unusual = !last_number(instruction->op_str, &decoded->value);
    }
}

static size_t decode(struct decoder *decoder, struct code code, struct decoded group[MOST_IN_GROUP])
{
    const struct shape *known = known_shape(decoder, code);
    if (known) {
        group[0] = (struct decoded){.shape = *known};
        return 1;
    }
    const cs_insn *instruction = code.size >= SIZE ? disassemble(decoder, code) : NULL;
    if (!instruction)
        return 0;
    struct shape *shape = &group[0].shape;
    group[0] = (struct decoded){.shape.size = SIZE};
    classify(instruction, (uint32_t)read_unsigned(code.bytes, SIZE), &group[0]);
    if (shape->flow != FLOW_JUMP && shape->flow != FLOW_CALL && !(shape->flags & ROW_HAS_OPERAND))
        remember_shape(decoder, code, SIZE, shape);
    return 1;
}

/* Give the address of each adr and adrp whose result is near. */
static void give_pages(struct index *index, struct code code, struct near near)
{
    for (size_t at = 0; at + SIZE <= code.size; at += SIZE) {
        uint64_t word = read_unsigned(code.bytes + at, SIZE), address = code.address + at;
        uint64_t field = sign_extended((word >> 3 & 0x1ffffc) | (word >> 29 & 3), 21);
        bool is_adrp = word >> 31;
        if ((word & 0x1f000000) == 0x10000000 &&
            is_near(near, is_adrp ? (address / PAGE + field) * PAGE : address + field))
            give(index, address);
    }
}

static void give_mentions(struct index *index, const struct isa *isa, struct code code, const struct wanted *wanted)
{
    for (size_t at = 0; at < wanted->origin_count; at++)
        give_fields(index, isa, code, (struct near){wanted, ANCHOR_REACH, FIELD_REACH}, &wanted->origins[at]);
    give_pages(index, code, (struct near){wanted, ANCHOR_REACH + PAGE, FIELD_REACH});
}

static void give_branches(struct index *index, struct code code, uint64_t target)
{
    for (size_t at = -code.address % SIZE; at + SIZE <= code.size; at += SIZE) {
        uint64_t word = read_unsigned(code.bytes + at, SIZE), distance;
        if ((word & 0x7c000000) == 0x14000000) /* b, bl */
            distance = sign_extended(word, 26);
        else if (word >> 24 == 0x54 || (word & 0x7e000000) == 0x34000000) /* b.cond, cbz, cbnz */
            distance = sign_extended(word >> 5, 19);
        else if ((word & 0x7e000000) == 0x36000000) /* tbz, tbnz */
            distance = sign_extended(word >> 5, 14);
        else
            continue;
        if (code.address + at + SIZE * distance == target)
            give(index, code.address + at);
    }
}

const struct isa aarch64_isa = {
    .name = "aarch64",
    .family = CS_ARCH_ARM64,
    .mode = CS_MODE_ARM,
    .alignment = SIZE,
    .address_mask = UINT64_MAX,
    .decode = decode,
    .give_mentions = give_mentions,
    .give_branches = give_branches,
};
