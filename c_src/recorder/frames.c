/* Reads a module's .eh_frame for how to unwind from one instruction. It follows only what leads to callers. */
#include "event.h"

enum { MOST_REMEMBERED = 4, PC_RELATIVE = 0x10, INDEX_COUNT_AT = 8, INDEX_ROWS_AT = 12, LONGEST_ENTRY = 1 << 20 };

/* DWARF's call frame instructions. The first three are the top two bits of a byte. */
enum {
    ADVANCE = 1, OFFSET = 2, RESTORE = 3,
    NOP = 0, ADVANCE_1 = 2, ADVANCE_2, ADVANCE_4, OFFSET_EXTENDED, RESTORE_EXTENDED, UNDEFINED, SAME_VALUE, REGISTER,
    REMEMBER, RECALL, FRAME, FRAME_REGISTER, FRAME_OFFSET, FRAME_EXPRESSION, EXPRESSION, OFFSET_SIGNED, FRAME_SIGNED,
    FRAME_OFFSET_SIGNED, VALUE_EXPRESSION = 0x16, SIGN_RETURN_ADDRESS = 0x2d, ARGUMENTS_SIZE,
};
/* The operations of an expression. */
enum { ADDRESS = 3, DEREFERENCE = 6, CONSTANT_4 = 0x0d, CONSTANT = 0x11, PLUS = 0x22, FIRST_BASE_REGISTER = 0x70 };

/* A position in unwind tables, which may be damaged or unmapped. */
struct cursor {
    struct careful memory;
    uintptr_t at;
};

/* A CIE: what the entries of several functions share. */
struct common {
    uint32_t code_unit, return_column;
    int32_t data_unit;
    unsigned char encoding;
    bool has_extras, is_signal;
    uintptr_t rules, end;
};

/* An FDE: the rules of one function. */
struct entry {
    struct common common;
    uintptr_t start, size; /* of its code */
    uintptr_t rules, end;
};

/* The interpreter of call frame instructions. `first` is the row that the CIE gives, for DW_CFA_restore. */
struct machine {
    struct cursor *cursor;
    const struct common *common;
    uintptr_t pc, wanted; /* the address of the row so far, and that for which one is sought */
    struct unwind_row row, first, remembered[MOST_REMEMBERED];
    unsigned depth;
};

/* Reads an unsigned number of `size` bytes. */
static uint32_t fixed(struct cursor *cursor, unsigned size)
{
    cursor->at += size;
    return (uint32_t)markpatch_trace_peek(&cursor->memory, cursor->at - size, size);
}

/* Reads a LEB128 number, and returns its low 32 bits. */
static uint32_t variable(struct cursor *cursor, bool is_signed)
{
    uint32_t value = 0, byte, bits = 0;

    do {
        byte = fixed(cursor, 1);
        value |= bits < 32 ? (byte & 0x7f) << bits : 0;
        bits += 7;
    } while (byte & 0x80 && bits < 70);
    return is_signed && byte & 0x40 && bits < 32 ? value | ~0u << bits : value;
}

/* Reads a pointer in a DW_EH_PE_ encoding. */
static uintptr_t pointer(struct cursor *cursor, unsigned encoding)
{
    unsigned form = encoding & 15, size = form == 3 || form == 11 ? 4 : form == 4 || form == 12 ? 8 : sizeof(uintptr_t);
    uintptr_t here = cursor->at, value = (uintptr_t)markpatch_trace_peek(&cursor->memory, here, size);

    cursor->at += size;
    return (form == 11 ? (uintptr_t)(int32_t)value : value) + ((encoding & 0x70) == PC_RELATIVE ? here : 0);
}

/* Reads the CIE at an address. */
static void read_common(struct cursor *cursor, uintptr_t at, struct common *common)
{
    char letters[8];
    unsigned count = 0, version;

    cursor->at = at;
    common->end = at + 4 + fixed(cursor, 4);
    cursor->at += 4;
    version = fixed(cursor, 1);
    while (count < sizeof letters && (letters[count] = (char)fixed(cursor, 1)))
        count++;
    common->code_unit = variable(cursor, false);
    common->data_unit = (int32_t)variable(cursor, true);
    common->return_column = version == 1 ? fixed(cursor, 1) : variable(cursor, false);
    common->encoding = 0;
    common->is_signal = false;
    common->has_extras = letters[0] == 'z';
    common->rules = common->has_extras ? variable(cursor, false) : 0;
    common->rules += cursor->at;
    for (unsigned index = 1; index < count; index++) {
        unsigned encoding =
            letters[index] == 'R' || letters[index] == 'L' || letters[index] == 'P' ? fixed(cursor, 1) : 0;

        if (letters[index] == 'R')
            common->encoding = (unsigned char)encoding;
        if (letters[index] == 'P')
            pointer(cursor, encoding);
        common->is_signal |= letters[index] == 'S';
    }
}

/* Reads the entry at an address, and returns whether it is an FDE that covers `pc`. Its end is filled in either way. */
static bool covers(struct cursor *cursor, uintptr_t at, uintptr_t pc, struct entry *entry)
{
    uint32_t size, back;

    cursor->at = at;
    size = fixed(cursor, 4);
    back = fixed(cursor, 4);
    entry->end = at + 4 + size;
    cursor->memory.has_failed |= size > LONGEST_ENTRY;
    if (!size || !back)
        return false;
    read_common(cursor, at + 4 - (uintptr_t)(int32_t)back, &entry->common);
    cursor->at = at + 8;
    entry->start = pointer(cursor, entry->common.encoding);
    entry->size = pointer(cursor, entry->common.encoding & 15);
    entry->rules = entry->common.has_extras ? variable(cursor, false) : 0;
    entry->rules += cursor->at;
    return pc - entry->start < entry->size && entry->common.end - entry->common.rules < LONGEST_ENTRY;
}

/* Returns an address from the search table of .eh_frame_hdr. Column 0 is a function's start, and 1 its FDE. */
static uintptr_t indexed(struct cursor *cursor, uintptr_t index, uint32_t row, unsigned column)
{
    cursor->at = index + INDEX_ROWS_AT + 8 * (uintptr_t)row + 4 * column;
    return index + (uintptr_t)(int32_t)fixed(cursor, 4);
}

/* Finds the FDE that covers `pc`: by binary search in .eh_frame_hdr, or else by reading all of .eh_frame. */
static bool find_entry(struct cursor *cursor, const struct trace_module *module, uintptr_t pc, struct entry *entry)
{
    uintptr_t index = (uintptr_t)module->index;
    uint32_t low = 0, high;

    if (!index) {
        for (uintptr_t at = (uintptr_t)module->entries; at < module->entries_end && !cursor->memory.has_failed;
             at = entry->end)
            if (covers(cursor, at, pc, entry))
                return true;
        return false;
    }
    cursor->at = index + INDEX_COUNT_AT;
    for (high = fixed(cursor, 4); high - low > 1;) {
        uint32_t middle = low + (high - low) / 2;

        *(indexed(cursor, index, middle, 0) <= pc ? &low : &high) = middle;
    }
    return high && covers(cursor, indexed(cursor, index, low, 1), pc, entry);
}

static struct place from_register(uint32_t column, int32_t offset)
{
    if (column == MACHINE_SP_COLUMN)
        return (struct place){PLACE_BY_SP, offset};
    return (struct place){column == MACHINE_FP_COLUMN ? PLACE_BY_FP : PLACE_LOST, offset};
}

/* Reads a DWARF expression that is a register plus an offset, perhaps dereferenced. Signal frames and realigned stacks
 * use no other form. */
static struct place expression(struct cursor *cursor, bool *is_indirect)
{
    uint32_t size = variable(cursor, false);
    uintptr_t end = cursor->at + size;
    uint32_t column = fixed(cursor, 1) - FIRST_BASE_REGISTER;
    struct place place = from_register(column, (int32_t)variable(cursor, true));

    *is_indirect = cursor->at + 1 == end && fixed(cursor, 1) == DEREFERENCE;
    if (cursor->at != end)
        place.base = PLACE_LOST;
    cursor->at = end;
    return place;
}

/* Reads an expression that computes a value, as the rules of markpatch's own trampolines do (markpatch/arch/cfi.py).
 * It is the stack pointer, the program counter or an address, plus constants. For any other the place is lost. */
static struct place computed(const struct machine *machine, struct cursor cursor)
{
    uint32_t size = variable(&cursor, false);
    uintptr_t end = cursor.at + size, sum;
    uint32_t code = fixed(&cursor, 1), column = code - FIRST_BASE_REGISTER;
    struct place place = {PLACE_LOST, 0};

    if (code == ADDRESS) {
        place.base = PLACE_IS_ROW;
        sum = pointer(&cursor, 0) - machine->wanted;
    } else {
        if (column == MACHINE_SP_COLUMN || column == machine->common->return_column)
            place.base = column == MACHINE_SP_COLUMN ? PLACE_IS_SP : PLACE_IS_PC;
        sum = (uintptr_t)(int32_t)variable(&cursor, true);
    }
    if (cursor.at < end) {
        code = fixed(&cursor, 1);
        sum += (uintptr_t)(int32_t)(code == CONSTANT_4 ? fixed(&cursor, 4) : variable(&cursor, true));
        if ((code != CONSTANT_4 && code != CONSTANT) || fixed(&cursor, 1) != PLUS)
            place.base = PLACE_LOST;
    }
    place.offset = (int32_t)sum;
    if (cursor.at != end || (uintptr_t)place.offset != sum || cursor.memory.has_failed)
        place.base = PLACE_LOST;
    return place;
}

/* Returns a register's place in a row, or null for a register that is not followed. */
static struct place *place_of(const struct machine *machine, struct unwind_row *row, uint32_t column)
{
    if (column == MACHINE_SP_COLUMN)
        return &row->saved[AT_SP];
    if (column == MACHINE_FP_COLUMN)
        return &row->saved[AT_FP];
    if (column == MACHINE_LINK_COLUMN)
        return &row->saved[AT_LINK];
    return column == machine->common->return_column ? &row->saved[AT_RETURN] : NULL;
}

/* Carries out an instruction that says where a register is. Returns false for any other instruction. */
static bool place_register(struct machine *machine, unsigned code, uint32_t column)
{
    struct cursor *cursor = machine->cursor;
    struct place *place = place_of(machine, &machine->row, column), found = {PLACE_LOST, 0};
    struct cursor operands = *cursor;
    bool is_indirect = false;

    if (code == OFFSET_EXTENDED || code == OFFSET_SIGNED)
        found =
            (struct place){PLACE_BY_FRAME,
                           (int32_t)variable(cursor, code == OFFSET_SIGNED) * machine->common->data_unit};
    else if (code == RESTORE_EXTENDED)
        found = place ? *place_of(machine, &machine->first, column) : found;
    else if (code == SAME_VALUE)
        found.base = PLACE_SAME;
    else if (code == REGISTER)
        variable(cursor, false);
    else if (code == EXPRESSION || code == VALUE_EXPRESSION)
        found = expression(cursor, &is_indirect);
    else if (code != UNDEFINED)
        return false;
    if (is_indirect != (code == VALUE_EXPRESSION))
        found = is_indirect ? (struct place){PLACE_LOST, 0} : computed(machine, operands);
    if (place)
        *place = found;
    return true;
}

/* Carries out one of the DW_CFA_def_cfa instructions. */
static void place_frame(struct machine *machine, unsigned code)
{
    struct cursor *cursor = machine->cursor;
    struct unwind_row *row = &machine->row;

    if (code == FRAME_EXPRESSION) {
        row->frame = expression(cursor, &row->is_indirect);
        return;
    }
    row->is_indirect = false;
    if (code == FRAME || code == FRAME_SIGNED || code == FRAME_REGISTER)
        row->frame = from_register(variable(cursor, false), row->frame.offset);
    if (code == FRAME || code == FRAME_OFFSET)
        row->frame.offset = (int32_t)variable(cursor, false);
    else if (code != FRAME_REGISTER)
        row->frame.offset = (int32_t)variable(cursor, true) * machine->common->data_unit;
}

/* Carries out one call frame instruction. Returns false for one that is not known. */
static bool carry_out(struct machine *machine, unsigned code)
{
    struct cursor *cursor = machine->cursor;

    if (code >> 6 == ADVANCE)
        machine->pc += (code & 63) * machine->common->code_unit;
    else if (code >> 6)
        return place_register(machine, code >> 6 == OFFSET ? OFFSET_EXTENDED : RESTORE_EXTENDED, code & 63);
    else if (code >= ADVANCE_1 && code <= ADVANCE_4)
        machine->pc += fixed(cursor, 1u << (code - ADVANCE_1)) * machine->common->code_unit;
    else if (code == REMEMBER && machine->depth < MOST_REMEMBERED)
        machine->remembered[machine->depth++] = machine->row;
    else if (code == RECALL && machine->depth)
        machine->row = machine->remembered[--machine->depth];
    else if ((code >= FRAME && code <= FRAME_EXPRESSION) || code == FRAME_SIGNED || code == FRAME_OFFSET_SIGNED)
        place_frame(machine, code);
    else if (code == ARGUMENTS_SIZE)
        variable(cursor, false);
    else if (code != NOP && code != SIGN_RETURN_ADDRESS)
        return place_register(machine, code, variable(cursor, false));
    return true;
}

/* Carries out the instructions from `rules` to `end`, as far as they apply to `pc`. Returns false if that fails. */
static bool run(struct machine *machine, uintptr_t rules, uintptr_t end, uintptr_t pc)
{
    struct cursor *cursor = machine->cursor;

    for (cursor->at = rules; cursor->at < end && machine->pc <= pc;)
        if (!carry_out(machine, fixed(cursor, 1)) || cursor->memory.has_failed)
            return false;
    return true;
}

bool markpatch_trace_find_row(const struct trace_module *module, uintptr_t pc, struct unwind_row *row)
{
    struct cursor cursor = {{{0, 0}, false}, 0};
    struct entry entry;
    struct machine machine;

    if (!find_entry(&cursor, module, pc, &entry) || cursor.memory.has_failed)
        return false;
    __builtin_memset(&machine, 0, sizeof machine);
    machine.cursor = &cursor;
    machine.common = &entry.common;
    machine.pc = entry.start;
    machine.wanted = pc;
    machine.row.frame.base = PLACE_LOST;
    machine.row.is_signal = entry.common.is_signal;
    machine.row.returns_by_link = entry.common.return_column == MACHINE_LINK_COLUMN;
    if (!run(&machine, entry.common.rules, entry.common.end, pc))
        return false;
    machine.first = machine.row;
    if (!run(&machine, entry.rules, entry.end, pc))
        return false;
    *row = machine.row;
    return true;
}
