/* Decodes and scans x86-64 and i386 code for the index. What it says of an instruction agrees with arch/x86/lift.py. */
#include "../internal.h"

enum { LONGEST_INSTRUCTION = 15, SHORT_REACH = 130 };

static const char STOPS[] = "hlt ud0 ud1 ud2 int3 ljmp retf iretd iretq sysret";
static const char HAS_TRAITS[] = "mfence sfence lfence xchg syscall sysenter int lcall "
                                 "movnt* vmovnt* maskmov* vmaskmov* movdir*";

static bool is_wide(const struct decoder *decoder) { return decoder->isa->mode == CS_MODE_64; }

/* Return the offset of an instruction's opcode, which is its size if it has only prefixes. */
static size_t opcode_offset(const struct decoder *decoder, const uint8_t *bytes, size_t size)
{
    size_t at = 0;
    while (at < size && (memchr("\x26\x2e\x36\x3e\x64\x65\x66\x67\xf0\xf2\xf3", bytes[at], 11) ||
                         (is_wide(decoder) && bytes[at] >> 4 == 4)))
        at++;
    return at;
}

/* Return whether an i386 instruction is a `lea` or a `mov` of a register to itself, with which assemblers pad. */
static bool is_idle(const char *name, const char *operands)
{
    if (!is_among(name, "lea mov") || operands[0] != 'e' || strlen(operands) < 8 || operands[3] != ',')
        return false;
    const char *source = operands + 5 + (starts_with(operands + 5, "cs:[") ? 3 : 0);
    if (source[0] != '[')
        return !strncmp(source, operands, 3) && !source[3];
    return !strncmp(source + 1, operands, 3) && (!strcmp(source + 4, "]") || !strcmp(source + 4, " + eiz]"));
}

static void classify_branch(const cs_insn *instruction, const char *name, struct shape *shape)
{
    bool is_call = !strcmp(name, "call"), is_direct = instruction->op_str[0] >= '0' && instruction->op_str[0] <= '9';
    if (is_direct)
        shape->flow = is_call ? FLOW_CALL : FLOW_JUMP;
    else
        shape->flow = is_call ? FLOW_INDIRECT_CALL : FLOW_INDIRECT_JUMP;
    shape->flags |= is_among(name, "call jmp") ? 0 : ROW_CONDITIONAL;
    shape->is_unusual |= !is_direct || is_among(name, "loop* xbegin jcxz jecxz jrcxz");
}

/* Fill in all of a shape that the instruction's text tells. */
static void classify(const struct decoder *decoder, const cs_insn *instruction, struct shape *shape)
{
    const char *space = strrchr(instruction->mnemonic, ' '), *name = space ? space + 1 : instruction->mnemonic;
    shape->is_unusual = strstr(instruction->mnemonic, "lock") || strstr(instruction->mnemonic, "notrack") ||
                        is_among(name, HAS_TRAITS);
    shape->adds_constant = is_among(name, "lea add");
    if (!strcmp(name, "nop") || (!is_wide(decoder) && is_idle(name, instruction->op_str)))
        shape->flags = ROW_PADDING;
    else if (is_among(name, "endbr64 endbr32"))
        shape->flags = ROW_LANDING_PAD;
    else if (!strcmp(name, "ret"))
        shape->flow = FLOW_RETURN;
    else if (is_among(name, STOPS))
        shape->flags = ROW_STOPS | (strcmp(name, "int3") ? 0 : ROW_PADDING);
    else if (is_among(name, "call j* loop* xbegin"))
        classify_branch(instruction, name, shape);
    else if (starts_with(name, "cmov"))
        shape->flags = ROW_CONDITIONAL;
    if (strstr(instruction->op_str, "[rip"))
        shape->flags |= ROW_HAS_OPERAND | (strcmp(name, "lea") ? 0 : ROW_FORMS_ADDRESS);
    else if (strstr(instruction->op_str, "ip"))
        shape->is_unusual = true;
}

static bool is_direct_branch(const struct shape *shape) { return shape->flow == FLOW_JUMP || shape->flow == FLOW_CALL; }

/* Return the address that the distance in an instruction leads to. Only a branch has one of a single byte. */
static inline uint64_t distance_target(const struct decoder *decoder, const struct shape *shape, struct code code)
{
    const uint8_t *field = code.bytes + shape->field;
    uint64_t distance = shape->size - shape->field < 4 ? sign_extended(*field, 8) : read_distance(field);
    return (code.address + shape->size + distance) & decoder->isa->address_mask;
}

/* Return the address that capstone says a branch or a RIP-relative operand leads to. */
static uint64_t reported_target(const cs_insn *instruction, const struct shape *shape)
{
    const cs_x86 *detail = &instruction->detail->x86;
    for (unsigned at = 0; at < detail->op_count; at++) {
        const cs_x86_op *operand = &detail->operands[at];
        if (operand->type == X86_OP_IMM && is_direct_branch(shape))
            return (uint64_t)operand->imm;
        if (operand->type == X86_OP_MEM && operand->mem.base == X86_REG_RIP)
            return instruction->address + instruction->size + (uint64_t)operand->mem.disp;
    }
    return 0;
}

/* Return whether a conditional jump has at most a hint or `bnd` before it, which its copy can do without. */
static bool has_usual_prefix(const struct decoder *decoder, const uint8_t *bytes, size_t size)
{
    size_t count = opcode_offset(decoder, bytes, size);
    return count == 0 || (count == 1 && memchr("\x2e\x3e\xf2", bytes[0], 3));
}

/* Find the field that holds an instruction's distance. Returns false unless it gives the address that capstone does. */
static bool locate_distance(const struct decoder *decoder, const cs_insn *instruction, struct code code,
                            struct decoded *decoded)
{
    const cs_x86_encoding *encoding = &instruction->detail->x86.encoding;
    struct shape *shape = &decoded->shape;
    bool is_branch = is_direct_branch(shape);
    unsigned field = is_branch ? encoding->imm_offset : encoding->disp_offset, rest = shape->size - field;
    decoded->value = reported_target(instruction, shape);
    if (!field || field >= shape->size || (is_branch ? rest != 1 && rest != 4 : rest < 4))
        return false;
    if (is_branch ? memchr(code.bytes, 0x66, field) || memchr(code.bytes, 0x67, field)
                  : (code.bytes[field - 1] & 0xc7) != 5)
        return false; /* A prefix may cut the target short; or the field does not follow its ModR/M byte. */
    if (shape->flags & ROW_CONDITIONAL && is_branch && !has_usual_prefix(decoder, code.bytes, shape->size))
        return false;
    shape->field = field;
    return distance_target(decoder, shape, code) == decoded->value;
}

static void locate_constants(const cs_x86_encoding *encoding, struct shape *shape)
{
    unsigned starts[] = {encoding->disp_offset, encoding->imm_offset};
    unsigned ends[] = {encoding->imm_offset > encoding->disp_offset ? encoding->imm_offset : shape->size, shape->size};
    for (unsigned at = 0; at < 2; at++) {
        if (starts[at] && starts[at] != shape->field && starts[at] + 4 <= ends[at] && ends[at] <= shape->size) {
            shape->constant_at[at] = starts[at];
            shape->constant_size[at] = ends[at] - starts[at] == 8 ? 8 : 4;
        }
    }
}

/* Return how many of an instruction's first bytes decide its shape. The others are distances and constants. */
static unsigned key_length(const cs_x86_encoding *encoding, const struct shape *shape, const uint8_t *bytes,
                           size_t opcode)
{
    unsigned modrm = encoding->modrm_offset, fields = opcode + 1;
    bool is_escaped = memchr("\x0f\x62\x8f\xc4\xc5", bytes[opcode], 5);
    if (is_direct_branch(shape))
        return shape->field;
    if (modrm >= shape->size || memchr(bytes, 0x67, opcode) || (is_escaped && !modrm))
        return shape->size;
    if (modrm)
        fields = modrm + 1 + (bytes[modrm] < 0xc0 && (bytes[modrm] & 7) == 4);
    if (is_escaped) { /* There, a last byte that looks like a constant can be a part of the opcode. */
        unsigned displacement_size = bytes[modrm] >> 6 == 1 ? 1 : 4;
        return encoding->disp_offset == fields && fields + displacement_size == shape->size ? fields : shape->size;
    }
    return (encoding->disp_offset ? encoding->disp_offset : encoding->imm_offset) == fields ? fields : shape->size;
}

/* Decode a ud0 or a ud1. capstone leaves out their operands, so it is shown an imul, which has the same ones. */
static bool decode_trap(struct decoder *decoder, struct code code, struct decoded *decoded)
{
    uint8_t bytes[LONGEST_INSTRUCTION];
    size_t size = code.size < sizeof bytes ? code.size : sizeof bytes;
    memcpy(bytes, code.bytes, size);
    bytes[opcode_offset(decoder, bytes, size) + 1] = 0xaf;
    const cs_insn *instruction = disassemble(decoder, (struct code){bytes, size, code.address});
    if (instruction)
        *decoded = (struct decoded){.shape = {.size = instruction->size, .flags = ROW_STOPS, .is_unusual = true}};
    return instruction;
}

static bool is_trap(struct code code, size_t opcode)
{
    if (opcode > 4 || opcode + 2 > code.size || code.bytes[opcode] != 0x0f)
        return false;
    for (size_t at = 0; at < opcode; at++)
        if (memchr("\x64\x65\xf0\xf2\xf3", code.bytes[at], 5))
            return false;
    return code.bytes[opcode + 1] == 0xb9 || code.bytes[opcode + 1] == 0xff;
}

/* Have capstone decode an instruction, and remember its shape if that is sure to hold for others. */
static bool decode_anew(struct decoder *decoder, struct code code, struct decoded *decoded)
{
    size_t opcode =
        opcode_offset(decoder, code.bytes, code.size < LONGEST_INSTRUCTION ? code.size : LONGEST_INSTRUCTION);
    if (is_trap(code, opcode))
        return decode_trap(decoder, code, decoded);
    const cs_insn *instruction = disassemble(decoder, code);
    if (!instruction)
        return false;
    const cs_x86_encoding *encoding = &instruction->detail->x86.encoding;
    struct shape *shape = &decoded->shape;
    *decoded = (struct decoded){.shape.size = instruction->size};
    classify(decoder, instruction, shape);
    if ((is_direct_branch(shape) || shape->flags & ROW_HAS_OPERAND) &&
        !locate_distance(decoder, instruction, code, decoded)) {
        shape->is_unusual = true;
        shape->field = 0;
        return true;
    }
    locate_constants(encoding, shape);
    if (opcode >= shape->size) /* capstone takes a prefix for an instruction only because of what follows it. */
        return true;
    /* Whether an i386 `lea` is padding depends on its displacement. */
    const char *source = strchr(instruction->op_str, '[');
    bool may_be_idle =
        !is_wide(decoder) && shape->adds_constant && source && !strncmp(source + 1, instruction->op_str, 3);
    remember_shape(decoder, code, may_be_idle ? shape->size : key_length(encoding, shape, code.bytes, opcode), shape);
    return true;
}

static inline bool decode_one(struct decoder *decoder, struct code code, struct decoded *decoded)
{
    const struct shape *shape = known_shape(decoder, code);
    if (!shape)
        return decode_anew(decoder, code, decoded);
    decoded->shape = *shape;
    decoded->value = shape->field ? distance_target(decoder, shape, code) : 0;
    return true;
}

static size_t decode(struct decoder *decoder, struct code code, struct decoded group[MOST_IN_GROUP])
{
    if (!decode_one(decoder, code, &group[0]))
        return 0;
    struct code rest = code_after(code, group[0].shape.size);
    if (group[0].shape.flow != FLOW_CALL || group[0].value != rest.address)
        return 1;
    /* A call of the next instruction only pushes the program counter, which a `pop` may then take. */
    group[0] = (struct decoded){.shape = {.size = group[0].shape.size, .is_unusual = true}};
    if (group[0].shape.size != 5 || !rest.size || rest.bytes[0] >> 3 != 0x58 >> 3)
        return 1;
    group[1] = (struct decoded){.shape = {.size = 1, .flags = ROW_CONTINUES, .is_unusual = true}};
    return 2;
}

/* Note what the two bytes before a 32-bit field at `at` may make of it: a long branch, or a `lea` of a label. */
static inline void scan_field(struct index *index, struct code block, size_t at, bool has_tables)
{
    uint64_t end = block.address + at + 4, target = end + read_distance(block.bytes + at);
    note_far_branch(index, end, has_tables ? target : (uint32_t)target);
    if (has_tables && at >= 3 && block.bytes[at - 2] == 0x8d && (block.bytes[at - 3] & 0xfb) == 0x48 &&
        (block.bytes[at - 1] & 0xc7) == 5)
        note_table(index, target);
}

typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));

/* Whether two bytes may come before a 32-bit distance: call, jmp, jcc, lea or xbegin. It takes vectors too. */
#define PRECEDES_DISTANCE(first, second)                                                   \
    ((((second) & 0xfe) == 0xe8) | (((first) == 0x0f) & (((second) & 0xf0) == 0x80)) |     \
     (((first) == 0x8d) & (((second) & 0xc7) == 0x05)) | (((first) == 0xc7) & ((second) == 0xf8)))

/* Return a bit for each of the 16 fields from `field` on, which is set if its two bytes before may be an opcode. */
static inline uint64_t likely_fields(const uint8_t *field)
{
    sixteen_bytes first, second;
    uint64_t halves[2];
    memcpy(&first, field - 2, sizeof first);
    memcpy(&second, field - 1, sizeof second);
    sixteen_bytes found = (sixteen_bytes)PRECEDES_DISTANCE(first, second) & 1;
    memcpy(halves, &found, sizeof halves);
    const uint64_t gather = UINT64_C(0x0102040810204080); /* brings the low bit of each byte into the top byte */
    return halves[0] * gather >> 56 | halves[1] * gather >> 56 << 8;
}

static inline void scan(struct index *index, struct code block, bool has_tables)
{
    size_t at = 2;
    if (block.size >= 5 && (block.bytes[0] & 0xfe) == 0xe8)
        scan_field(index, block, 1, has_tables);
    for (; at + 64 + 4 <= block.size; at += 64) {
        uint64_t fields = 0;
        for (unsigned lane = 0; lane < 64; lane += 16)
            fields |= likely_fields(block.bytes + at + lane) << lane;
        for (; fields; fields &= fields - 1)
            scan_field(index, block, at + __builtin_ctzll(fields), has_tables);
    }
    for (; at + 4 <= block.size; at++)
        if (PRECEDES_DISTANCE(block.bytes[at - 2], block.bytes[at - 1]))
            scan_field(index, block, at, has_tables);
}

static void scan_x86_64(struct index *index, struct code block) { scan(index, block, true); }

static void scan_i386(struct index *index, struct code block) { scan(index, block, false); }

static void give_mentions(struct index *index, const struct isa *isa, struct code code, const struct wanted *wanted)
{
    struct near near = {wanted, FIELD_REACH, 4};
    for (size_t at = 0; at < wanted->origin_count; at++)
        give_fields(index, isa, code, near, &wanted->origins[at]);
    give_fields(index, isa, code, near, NULL);
}

static void give_branches(struct index *index, struct code code, uint64_t target)
{
    for (size_t at = 0; at + 5 <= code.size; at++) {
        if (read_unsigned(code.bytes + at + 1, 4) != (uint32_t)(target - code.address - at - 5))
            continue;
        if ((code.bytes[at] & 0xfe) == 0xe8)
            give(index, code.address + at);
        else if (at && code.bytes[at - 1] == 0x0f && code.bytes[at] >> 4 == 8)
            give(index, code.address + at - 1);
    }
    for (uint64_t at = address_before(address_before(target, 129), code.address); at < code.size; at++) {
        if (at + 2 > code.size || code.address + at > address_after(target, 126))
            break;
        bool is_short_jump = code.bytes[at] == 0xeb || code.bytes[at] >> 4 == 7;
        if (is_short_jump && code.address + at + 2 + sign_extended(code.bytes[at + 1], 8) == target)
            give(index, code.address + at);
    }
}

/* Give the result of each call that is followed by an optional `pop`, and by an `add` of a constant to a register. */
static void give_got_guesses(struct index *index, struct code code)
{
    for (size_t at = 0; at + 10 <= code.size; at++) {
        if (code.bytes[at] != 0xe8)
            continue;
        size_t add = at + 5 + (code.bytes[at + 5] >> 3 == 0x58 >> 3);
        bool has_modrm = code.bytes[add] == 0x81 && code.bytes[add + 1] >> 3 == 0xc0 >> 3;
        size_t constant = add + 1 + has_modrm;
        if ((has_modrm || code.bytes[add] == 0x05) && constant + 4 <= code.size)
            give(index, (uint32_t)(code.address + at + 5 + read_distance(code.bytes + constant)));
    }
}

const struct isa x86_64_isa = {
    .name = "x86-64",
    .family = CS_ARCH_X86,
    .mode = CS_MODE_64,
    .needs_detail = true,
    .alignment = 1,
    .nearby = SHORT_REACH,
    .address_mask = UINT64_MAX,
    .decode = decode,
    .give_mentions = give_mentions,
    .give_branches = give_branches,
    .scan = scan_x86_64,
};

const struct isa i386_isa = {
    .name = "i386",
    .family = CS_ARCH_X86,
    .mode = CS_MODE_32,
    .needs_detail = true,
    .alignment = 1,
    .nearby = SHORT_REACH,
    .address_mask = UINT32_MAX,
    .decode = decode,
    .give_mentions = give_mentions,
    .give_branches = give_branches,
    .scan = scan_i386,
    .give_got_guesses = give_got_guesses,
};
